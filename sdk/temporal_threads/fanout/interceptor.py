"""Marks a fan-out's activities in its workflow, and serves those marks on the activity's worker."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError
from temporalio.worker import (
    ActivityInboundInterceptor,
    ActivityOutboundInterceptor,
    ContinueAsNewInput,
    ExecuteActivityInput,
    StartActivityInput,
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)

from temporal_threads.fanout import values
from temporal_threads.fanout.claims import claim
from temporal_threads.fanout.paging import Page
from temporal_threads.proto.fanout_pb2 import Job, Role, Supply
from temporal_threads.proto.threads_pb2 import Caller
from temporal_threads.runtime import wire
from temporal_threads.runtime.interceptor import run_being_set_up
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import THREAD_HEADER, Tree

WORKFLOW_TYPE = "temporal-threads.fan-out"
ROLE_HEADER = "temporal-threads-fan-out"

_MAX_BEAT_SECONDS = 1.0


class Marks:
    """The headers of a fan-out workflow's activities, by activity type."""

    def __init__(self, run: Run) -> None:
        self.headers: dict[str, dict[str, Payload]] = {}

    def describe(self, job: Job, sizes: values.Sizes, allowance: int) -> None:
        work = Role(kind=Role.BATCH if job.batched else Role.ITEM)
        if job.keep_results:
            work.value_bytes, work.allowance = sizes.value, allowance
        roles = {
            job.loader.activity: Role(kind=Role.LOADER, value_bytes=sizes.value),
            job.work.activity: work,
        }
        # To an item, the current thread is the one that called the fan-out.
        caller = wire.encode(Caller(path=job.caller_path, name=job.caller_name)).payload
        for name, role in roles.items():
            self.headers[name] = {THREAD_HEADER: caller, ROLE_HEADER: wire.encode(role).payload}


class FanOutInbound(WorkflowInboundInterceptor):
    """Goes before the threads' layer, so that it has the last word on headers."""

    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        run = run_being_set_up()
        if run.info.workflow_type == WORKFLOW_TYPE:
            run.part(Tree).may_continue = True
            outbound = _FanOutOutbound(outbound, run)
        super().init(outbound)


class _FanOutOutbound(WorkflowOutboundInterceptor):
    def __init__(self, next: WorkflowOutboundInterceptor, run: Run) -> None:
        super().__init__(next)
        self._run = run

    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        # The user's interceptors may start activities of their own here.
        marks = self._run.part(Marks).headers.get(input.activity, {})
        return super().start_activity(replace(input, headers={**input.headers, **marks}))

    def continue_as_new(self, input: ContinueAsNewInput) -> NoReturn:
        # They make the next run the same thread, under the same leases.
        super().continue_as_new(replace(input, headers={**self._run.info.headers, **input.headers}))


class RoleInbound(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, client: Callable[[], Client]) -> None:
        super().__init__(next)
        self._client = client

    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        self._pulse = _Pulse(outbound)
        super().init(self._pulse)

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        role = wire.header(input.headers, ROLE_HEADER, Role)
        if role is None:
            return await super().execute_activity(input)
        began = time.monotonic()
        if role.kind == Role.ITEM:
            result = await super().execute_activity(input)
            if not role.value_bytes:
                return None
            size = _checked_size(result, role.value_bytes)
        else:
            with self._pulse.beating():
                result = await super().execute_activity(input)
            if role.kind == Role.LOADER:
                return _packed_page(result, role.value_bytes)
            size = result.payload.ByteSize() if isinstance(result, RawValue) else 0
        if 0 < role.allowance < size:
            with self._pulse.beating():
                await claim(self._client(), size, began)
        return result


class _Pulse(ActivityOutboundInterceptor):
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
