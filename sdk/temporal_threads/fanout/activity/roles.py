"""What an activity's worker adds to an activity that has a role in a fan-out."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError
from temporalio.worker import ActivityOutboundInterceptor

from temporal_threads.fanout import values
from temporal_threads.fanout.claims import claim
from temporal_threads.fanout.names import ROLE_HEADER
from temporal_threads.fanout.paging import Page
from temporal_threads.proto.fanout_pb2 import Role, Supply
from temporal_threads.runtime import wire

_MAX_BEAT_SECONDS = 1.0


async def run_in_role(
    headers: Mapping[str, Payload],
    execute: Callable[[], Awaitable[object]],
    heartbeat: AutoHeartbeat,
    client: Callable[[], Client],
) -> object:
    """Run an activity by calling ``execute``, and give what the fan-out needs of its result."""
    role = wire.header(headers, ROLE_HEADER, Role)
    if role is None:
        return await execute()
    began = time.monotonic()
    if role.kind == Role.ITEM:
        result = await execute()
        if not role.value_bytes:
            return None
        size = _checked_size(result, role.value_bytes)
    else:
        with heartbeat.beating():
            result = await execute()
        if role.kind == Role.LOADER:
            return _packed_page(result, role.value_bytes)
        size = result.payload.ByteSize() if isinstance(result, RawValue) else 0
    if 0 < role.allowance < size:
        with heartbeat.beating():
            await claim(client(), size, began)
    return result


class AutoHeartbeat(ActivityOutboundInterceptor):
    """Heartbeats from the event loop, so also while a sync function holds its thread."""

    _details: Sequence[Any] | None = None

    def heartbeat(self, *details: Any) -> None:
        self._details = details
        super().heartbeat(*details)

    @contextmanager
    def beating(self) -> Iterator[None]:
        task = asyncio.create_task(self._keep_up())
        try:
            yield
        finally:
            task.cancel()

    async def _keep_up(self) -> None:
        info = self.info()
        if info.heartbeat_timeout is None:
            return
        while True:
            await asyncio.sleep(min(info.heartbeat_timeout.total_seconds() / 4, _MAX_BEAT_SECONDS))
            # An empty one would wipe out the checkpoint that the user's code resumes from.
            self.heartbeat(*(info.heartbeat_details if self._details is None else self._details))


def _checked_size(result: Any, most: int) -> int:
    if (size := len(values.serialize(activity.payload_converter(), result))) > most:
        raise values.too_large(f"the result of {activity.info().activity_type}()", size, most)
    return size


def _packed_page(page: Any, most: int) -> RawValue:
    """Converts the items one by one, here where their types are known."""
    name = activity.info().activity_type
    if not isinstance(page, Page):
        raise ApplicationError(
            f"{name}() is a loader, and must return Page(items, next_cursor), not a "
            f"{type(page).__name__}",
            type="TypeError",
            non_retryable=True,
        )
    converter, last = activity.payload_converter(), page.next_cursor is None
    items = [values.serialize(converter, item) for item in page.items]
    cursor = b"" if last else values.serialize(converter, page.next_cursor)
    if (size := values.weigh(items) + len(cursor)) > most:
        fix = "lower page_size" if len(items) > 1 else ""
        raise values.too_large(f"what {name}() returned", size, most, fix)
    return wire.encode(Supply(packed=True, items=values.pack(items), last=last, cursor=cursor))
