"""Gives each workflow its Run, and puts the commands of those that use it under its budget.

Until a run has used the library, every call here passes straight through.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar, cast

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.converter import ActivitySerializationContext
from temporalio.exceptions import is_cancelled_exception
from temporalio.worker import (
    ExecuteWorkflowInput,
    HandleSignalInput,
    HandleUpdateInput,
    SignalChildWorkflowInput,
    SignalExternalWorkflowInput,
    StartActivityInput,
    StartChildWorkflowInput,
    StartNexusOperationInput,
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)

from temporal_threads import compat
from temporal_threads.runtime.budget import ACTIVITY_EVENTS, END_EVENTS, SIGNAL_EVENTS, Budget, Lane
from temporal_threads.runtime.driver import TaskDriver, checkpoint
from temporal_threads.runtime.run import NOWHERE, PLACE, Run
from temporal_threads.runtime.settings import Settings
from temporal_threads.runtime.waiting import wait_deferring_cancel, wait_ignoring_cancel
from temporal_threads.runtime.waker import WAKE_SIGNAL

T = TypeVar("T")


def amended(input: T, **changes: Any) -> T:
    """``dataclasses.replace`` for an interceptor's input, at a fraction of the cost."""
    copy = object.__new__(type(input))
    copy.__dict__ = input.__dict__ | changes
    return copy


def run_being_set_up() -> Run:
    """The Run, for the ``init`` of an interceptor that comes after ``RunInbound``."""
    return cast(Run, cast(Any, workflow.get_signal_handler(WAKE_SIGNAL)).run)


class RunInbound(WorkflowInboundInterceptor):
    settings: ClassVar[Settings]
    """Set on a subclass, as temporalio makes the instances."""

    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        self._run = Run(self.settings, outbound.info())
        # Registered now, or a user's dynamic handler would get the first ones.
        wake = compat.raw_signal_handler(lambda _: None, 0)
        cast(Any, wake).run = self._run
        workflow.set_signal_handler(WAKE_SIGNAL, wake)
        super().init(_RunOutbound(outbound, self._run))

    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
        self._run.attach()
        return await super().execute_workflow(input)

    async def handle_signal(self, input: HandleSignalInput) -> None:
        self._run.attach()
        self._run.signals_received += 1
        await super().handle_signal(input)

    async def handle_update_handler(self, input: HandleUpdateInput) -> Any:
        self._run.attach()
        return await super().handle_update_handler(input)


class _RunOutbound(WorkflowOutboundInterceptor):
    """temporalio absorbs a cancel that comes during a signal or a start, so each of those runs
    in a task of its own, which nobody cancels by accident."""

    def __init__(self, next: WorkflowOutboundInterceptor, run: Run) -> None:
        super().__init__(next)
        self._run = run
        self._budget = run.part(Budget)

    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        run, lane = self._run, self._budget.activities
        if not run.used:
            lane.open += 1
            return self._start_admitted_activity(input)
        converter = run.converter(
            ActivitySerializationContext(
                namespace=run.info.namespace,
                activity_id=input.activity_id,
                activity_type=input.activity,
                activity_task_queue=input.task_queue or run.info.task_queue,
                workflow_id=run.info.workflow_id,
                workflow_type=run.info.workflow_type,
                is_local=False,
            )
        )
        payloads = converter.to_payloads(input.args) if input.args else []
        size = sum(payload.ByteSize() for payload in payloads)
        budget, what = self._budget, f"activity {input.activity!r}"
        share = budget.work_share
        budget.check_arguments(size, what)
        budget.check_history(what, (lane.open + 1) * ACTIVITY_EVENTS, size, share=share)
        if lane.try_enter(size):
            return self._start_admitted_activity(input)

        async def in_turn() -> Any:
            await lane.enter(size)
            with lane.leaving_on_error():
                budget.check_history(what, lane.open * ACTIVITY_EVENTS, share=share)
                # The caller may have changed its arguments meanwhile. If not, the user's
                # interceptors should see them as they are.
                changed = payloads and converter.to_payloads(input.args) != payloads
            frozen = replace(input, args=[*map(RawValue, payloads)]) if changed else input
            return await self._start_admitted_activity(frozen)

        # An ActivityHandle is a Task and nothing more.
        return cast("workflow.ActivityHandle[Any]", run.loop.create_task(in_turn()))

    def _start_admitted_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        with self._budget.activities.leaving_on_error():
            handle = super().start_activity(input)
        handle.add_done_callback(self._budget.activities.leave)
        return handle

    async def start_child_workflow(
        self, input: StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        run, lane = self._run, self._budget.children
        if not run.used:
            lane.open += 1
            return await self._start_admitted_child(input)
        await self._enter(lane, input.args, input.id, f"child workflow {input.id!r}", END_EVENTS)
        strand = TaskDriver.current(run)
        mark = len(strand.raised)
        start = run.loop.create_task(self._start_admitted_child(input))
        if await wait_ignoring_cancel(run, start):
            if start.exception() is None:
                child = start.result()
                child.cancel()
                await wait_ignoring_cancel(run, child)
                _raise_if_cancelled(child)
            strand.postpone(mark)
        return start.result()

    async def _enter(
        self, lane: Lane, args: Sequence[Any], target: str, what: str, events_each: int
    ) -> None:
        """Wait for a turn to send ``args`` to workflow ``target``."""
        payloads = self._run.converter(target).to_payloads(args) if args else []
        size = sum(payload.ByteSize() for payload in payloads)
        self._budget.check_arguments(size, what)
        await lane.enter(size)
        # The library's own signals are answers and releases, for which someone else is waiting.
        if PLACE.get() is not NOWHERE:
            with lane.leaving_on_error():
                self._budget.check_last_resort(what, lane.open * events_each + SIGNAL_EVENTS, 0)

    async def _start_admitted_child(
        self, input: StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        with self._budget.children.leaving_on_error():
            handle = await super().start_child_workflow(input)
        handle.add_done_callback(self._budget.children.leave)
        return handle

    async def signal_child_workflow(self, input: SignalChildWorkflowInput) -> None:
        await self._signal(super().signal_child_workflow(input), input, input.child_workflow_id)

    async def signal_external_workflow(self, input: SignalExternalWorkflowInput) -> None:
        await self._signal(super().signal_external_workflow(input), input, input.workflow_id)

    async def _signal(
        self,
        send: Coroutine[Any, Any, None],
        input: SignalChildWorkflowInput | SignalExternalWorkflowInput,
        target: str,
    ) -> None:
        run, lane = self._run, self._budget.signals
        if not run.used:
            lane.open += 1
            try:
                return await send
            finally:
                lane.leave()
        try:
            checkpoint(run)
            await self._enter(lane, input.args, target, f"signal {input.signal!r}", SIGNAL_EVENTS)
            sending = run.loop.create_task(send)
        except BaseException:
            send.close()
            raise
        sending.add_done_callback(lane.leave)
        await wait_deferring_cancel(run, sending)

    async def start_nexus_operation(
        self, input: StartNexusOperationInput[Any, T]
    ) -> workflow.NexusOperationHandle[T]:
        run = self._run
        if not run.used:
            return await super().start_nexus_operation(input)
        checkpoint(run)
        strand = TaskDriver.current(run)
        mark = len(strand.raised)
        start = run.loop.create_task(super().start_nexus_operation(input))
        if await wait_ignoring_cancel(run, start, start.cancel):
            _raise_if_cancelled(start)
            strand.postpone(mark)
        return start.result()


def _raise_if_cancelled(future: asyncio.Future[Any]) -> None:
    if future.cancelled() or ((error := future.exception()) and is_cancelled_exception(error)):
        raise asyncio.CancelledError
