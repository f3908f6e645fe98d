"""The one workflow interceptor. Each method calls the features that have a part in it, in order.

Until a run has used the library, none of these steps changes a command.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn, TypeVar
from weakref import WeakSet

from temporalio import workflow
from temporalio.worker import (
    ContinueAsNewInput,
    ExecuteWorkflowInput,
    HandleSignalInput,
    HandleUpdateInput,
    SignalChildWorkflowInput,
    SignalExternalWorkflowInput,
    StartActivityInput,
    StartChildWorkflowInput,
    StartLocalActivityInput,
    StartNexusOperationInput,
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)

from temporal_threads import compat
from temporal_threads.channels.carry.handlers import HandlerHold
from temporal_threads.channels.carry.store import BacklogStore
from temporal_threads.channels.remote.arguments import ChannelArguments
from temporal_threads.channels.remote.client import follow_parents_replies
from temporal_threads.channels.service import ChannelService
from temporal_threads.channels.signal_channel import SignalChannels
from temporal_threads.compat.interceptors import screen_signals
from temporal_threads.control.in_workflow import CommandReceiver
from temporal_threads.fanout.workflow.headers import RoleHeaders
from temporal_threads.locks.in_workflow import hooks as locks
from temporal_threads.locks.protocol import ACQUIRE_LOCK_SIGNAL_NAME, NOTICE_SIGNAL
from temporal_threads.locks.server.lock_workflow import LOCK_WORKFLOWS
from temporal_threads.observe.record.commands import CommandRecorder
from temporal_threads.observe.record.setup import start_recording
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.carry_over import restore_memo
from temporal_threads.runtime.commands import CommandSender
from temporal_threads.runtime.continuation import Continuation
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.settings import Settings
from temporal_threads.runtime.waker import WAKE_SIGNAL
from temporal_threads.threads import lifecycle
from temporal_threads.threads.child.ancestor_client import AncestorClient
from temporal_threads.threads.child.ancestor_server import AncestorServer
from temporal_threads.threads.child.child_side import PauseReceiver, reporting_to_parent
from temporal_threads.threads.child.later_runs import LaterRuns
from temporal_threads.threads.child.messages import (
    ANCESTOR_REPLY,
    ANCESTOR_REQUEST,
    INTERRUPTED,
    PAUSE,
)
from temporal_threads.threads.child.parent_side import ChildLinks
from temporal_threads.threads.continuing import ContinuationRule
from temporal_threads.threads.current import caller_headers
from temporal_threads.variables.carrying import take_over_variables
from temporal_threads.variables.service import VariableService

T = TypeVar("T")
ActivityInput = TypeVar("ActivityInput", StartActivityInput, StartLocalActivityInput)


class WorkflowInbound(WorkflowInboundInterceptor):
    """Sets up a workflow's ``Run``, and runs its run method and its handlers as threads."""

    settings: ClassVar[Settings]
    used_runs: ClassVar[WeakSet[Run]]
    searcher: ClassVar[locks.Searcher | None] = None
    """This is set once the worker runs. A replayer has none."""

    @classmethod
    def for_worker(cls, settings: Settings, used_runs: WeakSet[Run]) -> type[WorkflowInbound]:
        """Make a subclass that has one worker's state, as temporalio makes the instances itself.

        Each run that uses the library is added to ``used_runs``.
        """
        return type(cls.__name__, (cls,), {"settings": settings, "used_runs": used_runs})

    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        restore_memo(outbound.info())
        run = self._run = Run(self.settings, outbound.info())
        run.when_first_used(partial(self.used_runs.add, run))
        self._recorder = start_recording(run)

        # These are registered before any signal comes, or a user's dynamic handler would get it.
        workflow.set_signal_handler(WAKE_SIGNAL, compat.raw_signal_handler(lambda _: None, 0))
        PAUSE.listen(run.part(PauseReceiver).receive)
        ANCESTOR_REQUEST.listen(run.part(AncestorServer).receive)
        ANCESTOR_REPLY.listen(run.part(AncestorClient).receive)
        INTERRUPTED.listen(run.part(ChildLinks).receive_interrupt_report)
        CommandReceiver(run).listen()
        locks.listen_for_notices()
        run.part(locks.RunWaits).listen(self.searcher)
        screen_signals(run.loop, self._admit_signal)

        follow_parents_replies(run)
        run.part(AncestorServer).add_service(run.part(ChannelService).serve)
        run.part(AncestorServer).add_service(run.part(VariableService).serve)
        for participant in (ChannelArguments, HandlerHold, SignalChannels, BacklogStore):
            run.part(Continuation).join(run.part(participant))
        locks.inherit_leases(run)
        super().init(WorkflowOutbound(outbound, run, self._recorder))
        run.part(LaterRuns).load()
        take_over_variables(run)
        run.part(BacklogStore).load()
        run.part(HandlerHold).load()
        run.part(locks.LeaseCarrier).load()

    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
        run = self._run
        input = run.part(ChannelArguments).open(input)
        run_method = partial(self.next.execute_workflow, input)
        self._recorder.run_began()
        run.part(HandlerHold).run_began()
        async with run.part(locks.LeaseCarrier):
            try:
                top_thread = lifecycle.run_as_top_thread(run, input.type, run_method)
                result = await reporting_to_parent(run, top_thread)
            except workflow.ContinueAsNewError as exception:
                await run.part(Continuation).complete(exception)
        run.part(SignalChannels).warn_of_unread()
        run.part(HandlerHold).warn_of_undelivered()
        run.part(Budget).check_outgoing([result], "the workflow's result")
        return result

    async def _admit_signal(self, input: HandleSignalInput) -> bool:
        """A signal is held before any interceptor sees it, as they will see it in the next run."""
        self._run.count_signal()
        # A lock's answer is never held, though it may come to a user's dynamic handler.
        if input.signal in (ACQUIRE_LOCK_SIGNAL_NAME, NOTICE_SIGNAL):
            return True
        return await self._run.part(HandlerHold).admit_signal(input)

    async def handle_signal(self, input: HandleSignalInput) -> None:
        async def handle() -> None:
            # A pool gets grants too, from its members' mutexes, but those are for its table.
            in_lock_workflow = isinstance(workflow.instance(), LOCK_WORKFLOWS)
            if (in_lock_workflow or self._run.used) and not workflow.unsafe.is_replaying():
                self.settings.traffic.count()
            if in_lock_workflow or not locks.take_notice(self._run, input):
                handler = partial(self.next.handle_signal, input)
                await self._run.part(HandlerHold).handle_signal(input, handler)

        await lifecycle.run_signal_handler(self._run, input.signal, handle)

    async def handle_update_handler(self, input: HandleUpdateInput) -> Any:
        run, handler = self._run, partial(self.next.handle_update_handler, input)
        as_thread = partial(lifecycle.run_update_handler, run, input.update, handler)
        result = await run.part(HandlerHold).handle_update(input.update, as_thread)
        run.part(Budget).check_outgoing([result], f"the result of update {input.update!r}")
        return result


class WorkflowOutbound(WorkflowOutboundInterceptor):
    """Marks each command with its thread and its leases, and sends it within the run's budget."""

    def __init__(
        self, next: WorkflowOutboundInterceptor, run: Run, recorder: CommandRecorder
    ) -> None:
        super().__init__(next)
        self._run = run
        self._recorder = recorder
        self._sender = CommandSender(run, next)
        run.when_first_used(lambda: compat.intercept_timers(run.loop, self._start_timer))
        run.when_first_used(lambda: compat.wrap_replayed_timeouts(run.loop))

    def _start_timer(
        self, start: Callable[[str | None], asyncio.TimerHandle], summary: str | None, delay: float
    ) -> asyncio.TimerHandle:
        self._sender.admit_timer()
        return self._recorder.start_timer(start, summary, delay)

    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        def send(input: StartActivityInput) -> workflow.ActivityHandle[Any]:
            return self._sender.start_activity(self._run.part(RoleHeaders).add_to(input))

        return self._start_activity(input, send)

    def start_local_activity(self, input: StartLocalActivityInput) -> workflow.ActivityHandle[Any]:
        return self._start_activity(input, self._sender.start_local_activity)

    def _start_activity(
        self, input: ActivityInput, send: Callable[[ActivityInput], workflow.ActivityHandle[Any]]
    ) -> workflow.ActivityHandle[Any]:
        input = self._recorder.label_activity(input)
        with self._recorder.tracing_activity():
            leases = locks.leases_for_new_work(self._run)
            asked_for, input = input.cancellation_type, leases.mark_activity(input)
            if headers := caller_headers(self._run):
                input = replace(input, headers={**input.headers, **headers})
            handle = send(input)
        leases.track_activity(handle, input)
        if input.cancellation_type != asked_for:
            self._run.drivers.work_made_to_wait.add(handle)
        self._recorder.activity_started(handle, input.activity)
        return handle

    async def start_child_workflow(
        self, input: StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        link = self._run.part(ChildLinks).of_caller()
        input = self._recorder.label_child(input)
        with self._recorder.tracing_child():
            leases = locks.leases_for_new_work(self._run).for_child(is_thread=link is not None)
            input = leases.mark_child(input)
            if link is not None:
                input = link.before_start(input)
            handle = await leases.start_child(self._sender.start_child_workflow, input)
            if link is not None:
                link.after_start()
        if link is None:
            self._recorder.plain_child_started(handle, input)
        return handle

    async def start_nexus_operation(
        self, input: StartNexusOperationInput[Any, T]
    ) -> workflow.NexusOperationHandle[T]:
        leases = locks.leases_for_new_work(self._run)
        return await leases.start_nexus_operation(self._sender.start_nexus_operation, input)

    async def signal_child_workflow(self, input: SignalChildWorkflowInput) -> None:
        await self._sender.signal_child_workflow(input)

    async def signal_external_workflow(self, input: SignalExternalWorkflowInput) -> None:
        await self._sender.signal_external_workflow(input)

    def continue_as_new(self, input: ContinueAsNewInput) -> NoReturn:
        self.next.continue_as_new(self._run.part(ContinuationRule).prepare(input))
