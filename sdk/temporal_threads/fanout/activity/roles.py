"""What the plugin does around an activity that a fan-out has started."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError
from temporalio.worker import ExecuteActivityInput, WorkerConfig

from temporal_threads.fanout import values
from temporal_threads.fanout.activity.deaths import report_of_death
from temporal_threads.fanout.activity.give_back import giving_back
from temporal_threads.fanout.activity.heartbeat import AutoHeartbeat
from temporal_threads.fanout.activity.on_failed import with_failed_items
from temporal_threads.fanout.activity.pacing import PacedAttempt, WorkerPacing
from temporal_threads.fanout.activity.reservation import reserve_room
from temporal_threads.fanout.names import ROLE_HEADER
from temporal_threads.fanout.paging import Page
from temporal_threads.fanout.sizes import packed_size, too_large
from temporal_threads.proto.fanout_pb2 import ActivityRole, BatchRequest, ItemPage
from temporal_threads.runtime import wire


async def run_in_role(
    input: ExecuteActivityInput,
    execute: Callable[[ExecuteActivityInput], Awaitable[object]],
    heartbeat: AutoHeartbeat,
    client: Callable[[], Client],
    config: Callable[[], WorkerConfig],
    pacing: WorkerPacing,
    cancel: Callable[[], None],
) -> object:
    """Run an activity by calling ``execute``, and give the result that it should complete with.

    An activity that no fan-out started is left alone. Batches, loaders and ``on_failed`` get
    heartbeats, a loader's page is packed, and a result that the caller does not want is dropped.
    Items first get their tokens, if the fan-out has a rate limit. Room is reserved for a result
    that is larger than the activity's allowance.
    """
    role = wire.header(input.headers, ROLE_HEADER, ActivityRole)
    if role is None:
        return await execute(input)
    began = time.monotonic()

    async def execute_paced(input: ExecuteActivityInput) -> RawValue:
        nonlocal began
        attempt = PacedAttempt(input, role, pacing, heartbeat, cancel)
        result = await attempt.run(execute)
        began = attempt.granted_at or began
        return result

    result: object
    if role.kind == ActivityRole.ITEM and role.HasField("pacing"):
        result = await execute_paced(input)
        size = result.payload.ByteSize()
    elif role.kind == ActivityRole.ITEM:
        result = await execute(input)
        if not role.value_bytes:
            return None
        size = _checked_size(result, role.value_bytes)
    else:
        with heartbeat.beating():
            if role.kind == ActivityRole.LOADER:
                return _pack_page(await execute(input), role.value_bytes)
            if role.kind == ActivityRole.ON_FAILED:
                await execute(with_failed_items(input, config()))
                return None
            if report := await report_of_death(input.args[0], client):
                return report
            input = _within_rate_limits(input, config())
            if role.HasField("pacing"):
                result = await execute_paced(input)
            else:
                with giving_back(input.executor, client):
                    result = await execute(input)
        size = result.payload.ByteSize() if isinstance(result, RawValue) else 0
    if 0 < role.allowance < size:
        with heartbeat.beating():
            await reserve_room(client(), size, began)
    return result


def _within_rate_limits(input: ExecuteActivityInput, config: WorkerConfig) -> ExecuteActivityInput:
    """Tell a batch to run only its first item, if this worker limits the rate of activities.

    Those limits are shared with other activities and other workers, and are kept by temporalio and
    the server. So they count an item only if it is an activity.
    """
    limits = ("max_activities_per_second", "max_task_queue_activities_per_second")
    if not any(map(config.get, limits)):
        return input
    request = wire.decode(input.args[0], BatchRequest)
    request.rate_limited = True
    return replace(input, args=[wire.encode(request)])


def _checked_size(result: object, max_size: int) -> int:
    """Give the serialized size of ``result``, or raise ``LimitError`` if it is too large."""
    if (size := len(values.serialize(activity.payload_converter(), result))) > max_size:
        raise too_large(f"the result of {activity.info().activity_type}()", size, max_size)
    return size


def _pack_page(page: object, max_size: int) -> RawValue:
    """Turn a loader's ``Page`` into an ``ItemPage``, in which each item is a payload of its own.

    The workflow could not do this, because it does not know the types of the items.
    """
    name = activity.info().activity_type
    if not isinstance(page, Page):
        raise ApplicationError(
            f"{name}() is a loader, and must return Page(items, next_cursor), not a "
            f"{type(page).__name__}",
            type="TypeError",
            non_retryable=True,
        )
    converter, last = activity.payload_converter(), page.next_cursor is None
    items = [*map(values.serializer(converter), page.items)]
    cursor = b"" if last else values.serialize(converter, page.next_cursor)
    if (size := packed_size(items) + len(cursor)) > max_size:
        fix = "lower page_size" if len(items) > 1 else ""
        raise too_large(f"what {name}() returned", size, max_size, fix)
    return wire.encode(ItemPage(packed=True, items=values.pack(items), last=last, cursor=cursor))
