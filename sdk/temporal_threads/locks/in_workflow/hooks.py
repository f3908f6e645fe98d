"""What the workflow interceptor calls: to route locks' signals, and to put work under leases."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.worker import (
    HandleSignalInput,
    StartActivityInput,
    StartChildWorkflowInput,
    StartLocalActivityInput,
    StartNexusOperationInput,
)

from temporal_threads import compat
from temporal_threads.locks import protocol
from temporal_threads.locks.in_workflow.attachment import (
    LEASES_HEADER,
    LeaseAttachment,
    leases_over,
)
from temporal_threads.locks.in_workflow.request_table import RequestTable
from temporal_threads.locks.protocol import ACQUIRE_LOCK_SIGNAL_NAME, NOTICE_SIGNAL
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.proto.locks_pb2 import Notice
from temporal_threads.runtime import wire
from temporal_threads.runtime.place import current_place
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import LocalTree, scope_of_caller

T = TypeVar("T")
ChildHandle = workflow.ChildWorkflowHandle[Any, Any]
ActivityInput = TypeVar("ActivityInput", StartActivityInput, StartLocalActivityInput)
StartInput = TypeVar(
    "StartInput", StartActivityInput, StartLocalActivityInput, StartChildWorkflowInput
)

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


def inherit_leases(run: Run) -> None:
    """If this run is a child-workflow thread, put it under the leases that its header names."""
    tree = run.part(LocalTree)
    inherited = wire.header(run.info.headers, LEASES_HEADER, Leases) if tree.start else None
    for description in inherited.leases if inherited else ():
        lease = LeaseAttachment(run, description, in_block=True)
        tree.top.scope.attach(lease)
        tree.top.scope.add_finalizer(lease, lease.finalize_inherited)


def leases_for_new_work(run: Run) -> WorkLeases:
    """Give the leases that the caller's next command runs under. Raises if one of them is lost."""
    leases = [] if current_place() is None else leases_over(scope_of_caller(run))
    if leases:
        # Deadlines are checked before any thread resumes, but a bare task can run ahead of that.
        run.check_clock()
    for lease in leases:
        lease.raise_if_lost()
    return WorkLeases(leases)


class WorkLeases:
    """The leases that one activity or child workflow is about to be started under.

    The interceptor has them *mark* the command before it is sent, and *track* the handle
    afterwards. If there are no leases, every method does nothing.
    """

    def __init__(self, leases: Sequence[LeaseAttachment]) -> None:
        self._leases = leases

    def mark_activity(self, input: ActivityInput) -> ActivityInput:
        """Name the leases in a header, and have a cancel wait until the activity has stopped."""
        if not self._leases:
            return input
        wait = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
        return replace(self._with_header(input), cancellation_type=wait)

    def track_activity(self, handle: asyncio.Future[Any], input: ActivityInput) -> None:
        """Keep the leases from being released while the activity runs."""
        timeouts = input.start_to_close_timeout, getattr(input, "heartbeat_timeout", None)
        retried = input.retry_policy is None or input.retry_policy.maximum_attempts != 1
        for lease in self._leases:
            attempt_timeout = min(filter(None, timeouts), default=None) if retried else None
            lease.work.track_activity(handle, attempt_timeout)

    def for_child(self, *, is_thread: bool) -> WorkLeases:
        """Give the leases that a child-workflow thread inherits, which are those with a block.

        Only a block outlasts the threads in it. Any other lease could be released while the child
        still counted on it.
        """
        return WorkLeases([lease for lease in self._leases if is_thread and lease.in_block])

    def mark_child(self, input: StartChildWorkflowInput) -> StartChildWorkflowInput:
        """Name the leases in a header, which ``inherit_leases`` reads in the child."""
        return self._with_header(input) if self._leases else input

    async def start_child(
        self,
        start: Callable[[StartChildWorkflowInput], Awaitable[ChildHandle]],
        input: StartChildWorkflowInput,
    ) -> ChildHandle:
        """Start a child, and have the leases note it if it may leave activities running."""
        handle = await start(input)
        for lease in self._leases:
            lease.work.track_child(handle)
            if input.retry_policy and input.run_timeout:
                # If a run of the child times out and is retried, its parent is never told.
                lease.work.note_work_may_be_running()
        return handle

    async def start_nexus_operation(
        self,
        start: Callable[
            [StartNexusOperationInput[Any, T]], Awaitable[workflow.NexusOperationHandle[T]]
        ],
        input: StartNexusOperationInput[Any, T],
    ) -> workflow.NexusOperationHandle[T]:
        return await start(input)

    def _with_header(self, input: StartInput) -> StartInput:
        header = LeaseAttachment.header_for(self._leases)
        return replace(input, headers={**input.headers, LEASES_HEADER: header})
