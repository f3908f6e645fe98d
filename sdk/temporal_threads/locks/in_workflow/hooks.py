"""What the workflow interceptor calls: to route locks' signals, and to put work under leases."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from temporalio import exceptions, workflow
from temporalio.common import RawValue
from temporalio.worker import (
    HandleSignalInput,
    StartActivityInput,
    StartChildWorkflowInput,
    StartLocalActivityInput,
    StartNexusOperationInput,
)

from temporal_threads import compat
from temporal_threads.compat.patches import patch_was_denied
from temporal_threads.locks import protocol
from temporal_threads.locks.in_workflow.attachment import (
    LEASES_HEADER,
    LeaseAttachment,
    leases_over,
)
from temporal_threads.locks.in_workflow.carrying import LeaseCarrier as LeaseCarrier
from temporal_threads.locks.in_workflow.inheritance import inherit_leases as inherit_leases
from temporal_threads.locks.in_workflow.request_table import RequestTable
from temporal_threads.locks.in_workflow.tenure import TaskOrigins
from temporal_threads.locks.in_workflow.waits import RunWaits as RunWaits
from temporal_threads.locks.in_workflow.waits import Searcher as Searcher
from temporal_threads.locks.in_workflow.work import Operation
from temporal_threads.locks.protocol import ACQUIRE_LOCK_SIGNAL_NAME, NOTICE_SIGNAL
from temporal_threads.proto.locks_pb2 import Notice
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.place import current_place
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import AnyThread, scope_of_caller

T = TypeVar("T")
ChildHandle = workflow.ChildWorkflowHandle[Any, Any]
ActivityInput = TypeVar("ActivityInput", StartActivityInput, StartLocalActivityInput)
StartInput = TypeVar(
    "StartInput", StartActivityInput, StartLocalActivityInput, StartChildWorkflowInput
)

_WAIT_FOR_CANCEL = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
_ENDED_BY_SERVER = (exceptions.TimeoutError, exceptions.TerminatedError)

_ARITIES = {ACQUIRE_LOCK_SIGNAL_NAME: 2, NOTICE_SIGNAL: 1}
"""The signals that this library's locks send to a caller, and how many arguments each has."""


def listen_for_notices() -> None:
    """Make sure that locks' signals have a handler, so that they reach ``take_notice``.

    This is done for every run, because a grant can come before the run has asked for it: a failed
    workflow task may have sent the request. A workflow that uses these signal names for a lock of
    its own keeps its handlers.
    """
    if workflow.get_dynamic_signal_handler() is None:
        for name, arity in _ARITIES.items():
            if workflow.get_signal_handler(name) is None:
                workflow.set_signal_handler(name, compat.raw_signal_handler(_ignore, arity))


def _ignore(_: Sequence[object]) -> None:
    workflow.logger.warning("Ignored a lock's signal that answers no request of this run")


def take_notice(run: Run, input: HandleSignalInput) -> bool:
    """Act on a signal if it is a lock's answer to this library, and say whether it was."""
    if input.signal not in _ARITIES:
        return False
    args = input.args
    if len(args) == 2 and args[0] == input.signal and isinstance(args[1], list):
        # A dynamic handler gets the signal's name, and then its arguments as a list.
        args = args[1]
    if len(args) == _ARITIES[input.signal]:
        try:
            notice = protocol.decode(args[-1], Notice)
        except ValueError:
            return False
        if notice.lock_id and notice.id:
            run.part(RequestTable).on_notice(notice)
            return True
    elif len(args) == 1 and run.used:
        # A Go host's grant has one argument, which names the signal that releases it.
        name = args[0]
        if isinstance(name, RawValue):
            name = workflow.payload_converter().from_payload(name.payload)
        return isinstance(name, str) and run.part(RequestTable).on_go_grant(name)
    return False


def leases_for_new_work(run: Run) -> WorkLeases:
    """Give the leases that the caller's next command runs under.

    Raises if one of them is lost, or if the caller was begun under a lease that it has outlived.
    """
    if current_place() is None:
        return WorkLeases(run, [])
    leases = leases_over(scope_of_caller(run))
    if leases:
        # Deadlines are checked before any thread resumes, but a bare task can run ahead of that.
        run.check_clock()
    for lease in leases:
        lease.raise_if_lost()
    for tenure in run.part(TaskOrigins).outlived_by_caller():
        locked_again = any(lease.locked_id == tenure.locked_id for lease in leases)
        if not locked_again and ReplayGate.LEASES.is_open():
            raise tenure.error()
    return WorkLeases(run, leases)


class WorkLeases:
    """The leases that one activity, child workflow or Nexus operation is to be started under.

    The interceptor has them *mark* the command before it is sent, and *track* the handle
    afterwards. If there are no leases, every method does nothing.
    """

    def __init__(
        self, run: Run, leases: Sequence[LeaseAttachment], thread: AnyThread | None = None
    ) -> None:
        """``thread`` is given if the work is that thread's child workflow."""
        self._run = run
        self._leases = leases
        self._thread = thread

    def mark_activity(self, input: ActivityInput) -> ActivityInput:
        """Name the leases in a header, and have a cancel wait until the activity has stopped."""
        if not self._leases:
            return input
        if all(lease.passive for lease in self._leases):
            return self._with_header(input)
        return replace(self._with_header(input), cancellation_type=_WAIT_FOR_CANCEL)

    def track_activity(self, handle: asyncio.Future[Any], input: ActivityInput) -> None:
        """Keep the leases from being released while the activity runs."""
        if not self._leases:
            return
        timeouts = input.start_to_close_timeout, getattr(input, "heartbeat_timeout", None)
        retried = input.retry_policy is None or input.retry_policy.maximum_attempts != 1
        for lease in self._leases:
            attempt_timeout = min(filter(None, timeouts), default=None) if retried else None
            lease.work.track_activity(handle, attempt_timeout)
        if input.cancellation_type != _WAIT_FOR_CANCEL:
            handle.add_done_callback(self._after_activity_that_a_cancel_leaves_running)

    def _after_activity_that_a_cancel_leaves_running(self, handle: asyncio.Future[Any]) -> None:
        if isinstance(_cause_of_end(handle), exceptions.CancelledError):
            self._note_work_may_be_running()

    def for_child(self, *, is_thread: bool) -> WorkLeases:
        """Give the leases that a child workflow inherits, unless it is to be abandoned."""
        leases = [lease for lease in self._leases if lease.covers_caller()]
        # Asking the gate would write a marker for every child, so this only recalls its answer.
        if leases and patch_was_denied(self._run.loop, ReplayGate.LEASES.value):
            # Such a run's release waits for no child but the threads of a block.
            leases = [each for each in leases if is_thread and each.in_block and not each.passive]
        thread = scope_of_caller(self._run).thread if is_thread else None
        return WorkLeases(self._run, leases, thread)

    def mark_child(self, input: StartChildWorkflowInput) -> StartChildWorkflowInput:
        """Name the leases in a header, which ``inherit_leases`` reads in the child."""
        return self._with_header(input) if self._apply_to(input) else input

    async def start_child(
        self,
        start: Callable[[StartChildWorkflowInput], Awaitable[ChildHandle]],
        input: StartChildWorkflowInput,
    ) -> ChildHandle:
        """Start a child, and keep the leases from being released while it runs."""
        if not self._apply_to(input):
            return await start(input)
        # A thread waits for its own work however its code ends. A plain child says what it has left
        # running only if it succeeds.
        unsure = _ENDED_BY_SERVER if self._thread else BaseException
        handle = await self._track(start(input), lambda handle: handle, unsure)
        if input.retry_policy and input.run_timeout:
            # If a run of the child times out and is retried, its parent is never told.
            self._note_work_may_be_running()
        return handle

    async def start_nexus_operation(
        self,
        start: Callable[
            [StartNexusOperationInput[Any, T]], Awaitable[workflow.NexusOperationHandle[T]]
        ],
        input: StartNexusOperationInput[Any, T],
    ) -> workflow.NexusOperationHandle[T]:
        """Start a Nexus operation, and keep the leases from being released while it runs."""
        leases = self.for_child(is_thread=False)
        if not leases._leases:
            return await start(input)
        return await leases._track(start(input), compat.task_of_operation, BaseException)

    def _apply_to(self, child: StartChildWorkflowInput) -> bool:
        abandoned = child.parent_close_policy == workflow.ParentClosePolicy.ABANDON
        return bool(self._leases) and not abandoned

    async def _track(
        self,
        starting: Awaitable[T],
        end_of: Callable[[T], asyncio.Future[Any]],
        unsure: type[BaseException] | tuple[type[BaseException], ...],
    ) -> T:
        """Await an operation's start. If it ends by an ``unsure`` cause, its work may run on."""
        operation = Operation(self._run, self._thread)
        for lease in self._leases:
            lease.work.track_operation(operation)

        def end(cause: BaseException | None) -> None:
            for lease in self._leases:
                lease.work.end_operation(operation, may_have_left_work=isinstance(cause, unsure))

        try:
            handle = await starting
        except BaseException as error:
            began = isinstance(error, asyncio.CancelledError | exceptions.NexusOperationError)
            end(error if began else None)
            raise
        operation.note_started(end_of(handle))
        end_of(handle).add_done_callback(lambda ended: end(_cause_of_end(ended)))
        return handle

    def _note_work_may_be_running(self) -> None:
        for lease in self._leases:
            lease.work.note_work_may_be_running()

    def _with_header(self, input: StartInput) -> StartInput:
        header = LeaseAttachment.header_for(self._leases)
        return replace(input, headers={**input.headers, LEASES_HEADER: header})


def _cause_of_end(work: asyncio.Future[Any]) -> BaseException | None:
    """Give what ended an activity, a child or a Nexus operation, or None if it succeeded."""
    if work.cancelled():
        return exceptions.CancelledError()
    error = work.exception()
    return getattr(error, "cause", None) or error
