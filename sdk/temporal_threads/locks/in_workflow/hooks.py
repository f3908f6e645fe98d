"""What the workflow interceptor calls: to route locks' signals, and to put work under leases."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.worker import (
    HandleSignalInput,
    StartActivityInput,
    StartChildWorkflowInput,
    StartLocalActivityInput,
)

from temporal_threads import compat
from temporal_threads.locks import protocol
from temporal_threads.locks.in_workflow.holds import LEASES_HEADER, Hold, holds_at
from temporal_threads.locks.in_workflow.requests import Claims
from temporal_threads.locks.protocol import ACQUIRE_LOCK_SIGNAL_NAME, NOTICE_SIGNAL
from temporal_threads.proto.locks_pb2 import Leases, Notice
from temporal_threads.runtime import wire
from temporal_threads.runtime.place import current_place
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import LocalTree, scope_of_caller

ActivityInput = TypeVar("ActivityInput", StartActivityInput, StartLocalActivityInput)
Marked = TypeVar("Marked", StartActivityInput, StartLocalActivityInput, StartChildWorkflowInput)

_ARITIES = {ACQUIRE_LOCK_SIGNAL_NAME: 2, NOTICE_SIGNAL: 1}


def listen_for_notices() -> None:
    """Make sure that locks' signals have a handler, as a grant can come before the run has asked.

    A workflow may use these signal names for a lock of its own, and then keeps its handlers.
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
            run.part(Claims).on_notice(notice)
            return True
    elif len(args) == 1 and run.used:
        name = args[0]
        if isinstance(name, RawValue):
            name = workflow.payload_converter().from_payload(name.payload)
        return isinstance(name, str) and run.part(Claims).on_bare_grant(name)
    return False


def inherit_leases(run: Run) -> None:
    """Put a child-workflow thread under the leases that its header names."""
    tree = run.part(LocalTree)
    inherited = wire.header(run.info.headers, LEASES_HEADER, Leases) if tree.start else None
    for ref in inherited.leases if inherited else ():
        hold = Hold(run, ref, in_block=True)
        tree.top.scope.attach(hold)
        tree.top.scope.add_finalizer(hold, hold.end_in_child)


def leases_for_new_work(run: Run) -> WorkLeases:
    """Give the leases that the caller's next command runs under. Raises if one of them is lost."""
    holds = [] if current_place() is None else holds_at(scope_of_caller(run))
    if holds:
        # A bare task can resume ahead of the check of deadlines that every thread goes through.
        run.check_clock()
    for hold in holds:
        if hold.lost:
            raise hold.loss()
    return WorkLeases(holds)


class WorkLeases:
    """The leases over one activity or child workflow. With none, every method does nothing."""

    def __init__(self, holds: Sequence[Hold]) -> None:
        self._holds = holds

    def mark_activity(self, input: ActivityInput) -> ActivityInput:
        """Name the leases in a header, and have a cancel wait until the activity has stopped."""
        if not self._holds:
            return input
        wait = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
        return replace(self._with_header(input), cancellation_type=wait)

    def track_activity(self, handle: asyncio.Future[Any], input: ActivityInput) -> None:
        """Keep the leases from being released while the activity runs."""
        timeouts = input.start_to_close_timeout, getattr(input, "heartbeat_timeout", None)
        retried = input.retry_policy is None or input.retry_policy.maximum_attempts != 1
        for hold in self._holds:
            hold.track(handle, min(filter(None, timeouts), default=None) if retried else None)

    def inherited_by_child(self) -> WorkLeases:
        """Give the leases that a child-workflow thread inherits, which are those with a block.

        Only a block outlasts the threads in it. Any other lease could be released while the child
        still counted on it.
        """
        return WorkLeases([hold for hold in self._holds if hold.in_block])

    def mark_child(self, input: StartChildWorkflowInput) -> StartChildWorkflowInput:
        return self._with_header(input) if self._holds else input

    def track_child(self, handle: asyncio.Future[Any], input: StartChildWorkflowInput) -> None:
        for hold in self._holds:
            hold.track_child(handle)
            # Nothing would tell the holder of a run that timed out and was retried.
            hold.unquiet |= bool(input.retry_policy and input.run_timeout)

    def _with_header(self, input: Marked) -> Marked:
        leases = protocol.encode(Leases(leases=[hold.ref for hold in self._holds]))
        return replace(input, headers={**input.headers, LEASES_HEADER: leases.payload})
