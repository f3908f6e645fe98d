"""The last step of every outgoing command: the budget, the pacing, and cancels that come midway.

Until a run has used the library, its commands are only counted, and go out as they are.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.converter import ActivitySerializationContext
from temporalio.exceptions import is_cancelled_exception
from temporalio.worker import (
    SignalChildWorkflowInput,
    SignalExternalWorkflowInput,
    StartActivityInput,
    StartChildWorkflowInput,
    StartLocalActivityInput,
    StartNexusOperationInput,
    WorkflowOutboundInterceptor,
)

from temporal_threads import compat
from temporal_threads.runtime import shares
from temporal_threads.runtime.budget import (
    ACTIVITY_EVENTS,
    CHILD_END_EVENTS,
    SIGNAL_EVENTS,
    TIMER_EVENTS,
    Budget,
)
from temporal_threads.runtime.driver import CancelMark, TaskDriver, checkpoint
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.pacing import CommandQueue, OperationSlots, Pacing
from temporal_threads.runtime.place import current_place
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import wait_deferring_cancel, wait_ignoring_cancel
from temporal_threads.runtime.workload import COMMAND_COST, THREAD_COST, Workload

T = TypeVar("T")
SignalInput = TypeVar("SignalInput", SignalChildWorkflowInput, SignalExternalWorkflowInput)


class CommandSender:
    """Hands one run's commands to temporalio, each when there is room for it.

    temporalio absorbs a cancel that comes while a signal is being sent or a child is starting.
    So each of those runs in a task of its own, which nobody cancels by accident, while the caller
    waits and keeps any cancel for later.
    """

    def __init__(self, run: Run, outbound: WorkflowOutboundInterceptor) -> None:
        self._run = run
        self._outbound = outbound
        self._budget = run.part(Budget)
        self._pacing = run.part(Pacing)
        self._workload = run.part(Workload)
        self._operations = OperationSlots(run)

    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        run, queue = self._run, self._pacing.activities
        if not run.used:
            queue.enter_unpaced()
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
        access = budget.reserve_access
        budget.check_arguments(size, what)
        budget.admit_step(what, access, events=(queue.pending + 1) * ACTIVITY_EVENTS, size=size)
        self._workload.add(COMMAND_COST)
        if queue.try_enter(size):
            return self._start_admitted_activity(input)

        async def start_in_turn() -> Any:
            await queue.enter(size)
            with queue.leaving_on_error():
                budget.admit_step(what, access, events=queue.pending * ACTIVITY_EVENTS)
                changed = payloads and converter.to_payloads(input.args) != payloads
            # If the caller has changed its arguments meanwhile, send them as they were. If not,
            # keep the objects, so that the user's interceptors see them as usual.
            frozen = replace(input, args=[*map(RawValue, payloads)]) if changed else input
            return await self._start_admitted_activity(frozen)

        handle = run.loop.create_task(start_in_turn())
        run.drivers.queued_work.add(handle)
        # An ActivityHandle adds nothing to a Task.
        return cast("workflow.ActivityHandle[Any]", handle)

    def start_local_activity(self, input: StartLocalActivityInput) -> workflow.ActivityHandle[Any]:
        # The server does not see a local activity until it has ended, so there is nothing to pace.
        self._admit_small_step(f"local activity {input.activity!r}")
        handle = self._outbound.start_local_activity(input)
        self._workload.follow_local_activity(handle)
        return handle

    def admit_timer(self) -> None:
        """Raise ``LimitError`` if the history has no room for a timer of the calling thread."""
        self._admit_small_step("a timer")

    def _admit_small_step(self, what: str) -> None:
        budget = self._budget
        # A system task's steps release what others wait for, and nobody could catch their errors.
        if not self._run.used or current_place() is None:
            return
        if (
            not budget.has_room(shares.NEW_WORK, events=TIMER_EVENTS)
            and ReplayGate.LIMITS.is_open()
        ):
            budget.admit_step(what, budget.reserve_access, events=TIMER_EVENTS)
        self._workload.add(THREAD_COST)

    def _start_admitted_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        with self._pacing.activities.leaving_on_error():
            handle = self._outbound.start_activity(input)
        handle.add_done_callback(self._pacing.activities.leave)
        return handle

    async def start_child_workflow(
        self, input: StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        """Start a child. If the caller is cancelled meanwhile, cancel it and wait for its end."""
        run, queue = self._run, self._pacing.children
        if not run.used:
            queue.enter_unpaced()
            return await self._start_admitted_child(input)
        what = f"child workflow {input.id!r}"
        await self._wait_for_turn(queue, input.args, input.id, what, CHILD_END_EVENTS)
        driver = TaskDriver.current(run)
        mark = driver.mark()
        start = run.loop.create_task(self._start_admitted_child(input))
        if await wait_ignoring_cancel(run, start):
            if start.exception() is None:
                child = start.result()
                child.cancel()
                await wait_ignoring_cancel(run, child)
                _raise_if_cancelled(child, driver, mark)
            driver.postpone_cancel(mark)
        return start.result()

    async def _start_admitted_child(
        self, input: StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        with self._pacing.children.leaving_on_error():
            handle = await self._outbound.start_child_workflow(input)
        handle.add_done_callback(self._pacing.children.leave)
        return handle

    async def signal_child_workflow(self, input: SignalChildWorkflowInput) -> None:
        await self._signal(self._outbound.signal_child_workflow, input, input.child_workflow_id)

    async def signal_external_workflow(self, input: SignalExternalWorkflowInput) -> None:
        await self._signal(self._outbound.signal_external_workflow, input, input.workflow_id)

    async def _signal(
        self,
        send: Callable[[SignalInput], Coroutine[Any, Any, None]],
        input: SignalInput,
        target: str,
    ) -> None:
        run, queue = self._run, self._pacing.signals
        if not run.used:
            queue.enter_unpaced()
            try:
                return await send(input)
            finally:
                queue.leave()
        checkpoint(run)
        what = f"signal {input.signal!r}"
        await self._wait_for_turn(queue, input.args, target, what, SIGNAL_EVENTS)
        sending = run.loop.create_task(send(input))
        sending.add_done_callback(queue.leave)
        await wait_deferring_cancel(run, sending)

    async def start_nexus_operation(
        self, input: StartNexusOperationInput[Any, T]
    ) -> workflow.NexusOperationHandle[T]:
        run = self._run
        if not run.used:
            self._operations.take_unpaced()
            return await self._start_admitted_operation(input)
        checkpoint(run)
        await self._operations.take()
        driver = TaskDriver.current(run)
        mark = driver.mark()
        start = run.loop.create_task(self._start_admitted_operation(input))
        if await wait_ignoring_cancel(run, start, start.cancel):
            _raise_if_cancelled(start, driver, mark)
            driver.postpone_cancel(mark)
        return start.result()

    async def _start_admitted_operation(
        self, input: StartNexusOperationInput[Any, T]
    ) -> workflow.NexusOperationHandle[T]:
        try:
            handle = await self._outbound.start_nexus_operation(input)
        except BaseException:
            self._operations.give_back()
            raise
        compat.task_of_operation(handle).add_done_callback(self._operations.give_back)
        return handle

    async def _wait_for_turn(
        self, queue: CommandQueue, args: Sequence[object], target: str, what: str, events_each: int
    ) -> None:
        """Enter ``queue`` with a command that sends ``args`` to the workflow ``target``."""
        payloads = self._run.converter(target).to_payloads(args) if args else []
        size = sum(payload.ByteSize() for payload in payloads)
        self._budget.check_arguments(size, what)
        self._workload.add(COMMAND_COST)
        await queue.enter(size)
        # Only a thread's commands are refused here. Those of system tasks are replies and
        # releases, which another workflow is waiting for.
        if current_place() is not None:
            with queue.leaving_on_error():
                self._budget.check_last_resort(what, queue.pending * events_each + SIGNAL_EVENTS)


def _raise_if_cancelled(work: asyncio.Future[Any], driver: TaskDriver, since: CancelMark) -> None:
    error = None if work.cancelled() else work.exception()
    if work.cancelled() or (error and is_cancelled_exception(error)):
        raise driver.cancel_error_after_work(error, since)
