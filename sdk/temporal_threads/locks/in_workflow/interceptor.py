"""Routes what locks tell a workflow, and marks the work that it starts under a lease."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)

from temporal_threads import compat
from temporal_threads.locks import protocol
from temporal_threads.locks.in_workflow.holds import LEASES_HEADER, Hold, holds_at
from temporal_threads.locks.in_workflow.requests import Claims
from temporal_threads.locks.protocol import ACQUIRE_LOCK_SIGNAL_NAME, NOTICE_SIGNAL
from temporal_threads.locks.server.lock_workflow import LOCK_WORKFLOWS
from temporal_threads.proto.locks_pb2 import Leases, Notice
from temporal_threads.runtime import wire
from temporal_threads.runtime.interceptor import run_being_set_up
from temporal_threads.runtime.run import NOWHERE, PLACE, Run
from temporal_threads.threads.tree import Tree, look_here

T = TypeVar("T")
ActivityInput = TypeVar("ActivityInput", StartActivityInput, StartLocalActivityInput)
Marked = TypeVar("Marked", StartActivityInput, StartLocalActivityInput, StartChildWorkflowInput)

_ARITIES = {ACQUIRE_LOCK_SIGNAL_NAME: 2, NOTICE_SIGNAL: 1}


class LocksInbound(WorkflowInboundInterceptor):
    """A workflow may use these signal names for a lock of its own, and still gets those."""

    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        run = self._run = run_being_set_up()
        # A grant can come to a run that has not asked yet, so there is always a handler.
        if workflow.get_dynamic_signal_handler() is None:
            for name, arity in _ARITIES.items():
                if workflow.get_signal_handler(name) is None:
                    workflow.set_signal_handler(name, compat.raw_signal_handler(_ignore, arity))
        tree = run.part(Tree)
        inherited = wire.header(run.info.headers, LEASES_HEADER, Leases) if tree.start else None
        for ref in inherited.leases if inherited else ():
            hold = Hold(run, ref, in_block=True)
            tree.top.scope.holds += (hold,)
            tree.top.scope.finalizers[hold] = hold.end_in_child
        super().init(_LocksOutbound(outbound, run))

    async def handle_signal(self, input: HandleSignalInput) -> None:
        # A pool is told such things by its members' mutexes, and its table deals with them.
        if input.signal in _ARITIES and not isinstance(workflow.instance(), LOCK_WORKFLOWS):
            args = input.args
            if len(args) == 2 and args[0] == input.signal and isinstance(args[1], list):
                args = args[1]  # as a dynamic handler gets them
            if self._is_ours(input.signal, args):
                return
        await super().handle_signal(input)

    def _is_ours(self, signal: str, args: Sequence[Any]) -> bool:
        if len(args) == _ARITIES[signal]:
            try:
                notice = protocol.decode(args[-1], Notice)
            except ValueError:
                return False
            if notice.lock_id and notice.id:
                self._run.part(Claims).on_notice(notice)
                return True
        elif len(args) == 1 and self._run.used:
            name = args[0]
            if isinstance(name, RawValue):
                name = workflow.payload_converter().from_payload(name.payload)
            return isinstance(name, str) and self._run.part(Claims).on_bare_grant(name)
        return False


def _ignore(_: Sequence[Any]) -> None:
    workflow.logger.warning("Ignored a lock's signal that answers no request of this run")


class _LocksOutbound(WorkflowOutboundInterceptor):
    def __init__(self, next: WorkflowOutboundInterceptor, run: Run) -> None:
        super().__init__(next)
        self._run = run

    def _holds(self) -> list[Hold]:
        """The leases that new work would run under. Raises if one of them is lost."""
        if PLACE.get() is NOWHERE:
            return []
        holds = holds_at(look_here(self._run))
        if holds:
            # A bare task can resume ahead of the check that every thread goes through.
            self._run.tick()
        for hold in holds:
            if hold.lost:
                raise hold.loss()
        return holds

    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        return self._start(super().start_activity, input)

    def start_local_activity(self, input: StartLocalActivityInput) -> workflow.ActivityHandle[Any]:
        return self._start(super().start_local_activity, input)

    def _start(
        self, start: Callable[[ActivityInput], workflow.ActivityHandle[Any]], input: ActivityInput
    ) -> workflow.ActivityHandle[Any]:
        holds = self._holds()
        if not holds:
            return start(input)
        wait = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
        handle = start(replace(_marked(input, holds), cancellation_type=wait))
        timeouts = input.start_to_close_timeout, getattr(input, "heartbeat_timeout", None)
        retried = input.retry_policy is None or input.retry_policy.maximum_attempts != 1
        for hold in holds:
            hold.track(handle, min(filter(None, timeouts), default=None) if retried else None)
        return handle

    async def start_child_workflow(
        self, input: StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        # Only a block outlasts the threads in it. Without one the lease could be released while
        # the child still took it to stand.
        holds = [hold for hold in self._holds() if hold.in_block]
        if not holds or look_here(self._run).thread.link is None:
            return await super().start_child_workflow(input)
        child = await super().start_child_workflow(_marked(input, holds))
        for hold in holds:
            hold.track_child(child)
            # Nothing would tell of a run that timed out and was retried.
            hold.unquiet |= bool(input.retry_policy and input.run_timeout)
        return child

    async def start_nexus_operation(
        self, input: StartNexusOperationInput[Any, T]
    ) -> workflow.NexusOperationHandle[T]:
        self._holds()
        return await super().start_nexus_operation(input)


def _marked(input: Marked, holds: Sequence[Hold]) -> Marked:
    leases = protocol.encode(Leases(leases=[hold.ref for hold in holds]))
    return replace(input, headers={**input.headers, LEASES_HEADER: leases.payload})
