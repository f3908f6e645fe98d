"""Answers the queries, and says which thread each activity and child workflow belongs to."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.worker import (
    ExecuteWorkflowInput,
    StartActivityInput,
    StartChildWorkflowInput,
    StartLocalActivityInput,
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)

from temporal_threads.fanout.interceptor import WORKFLOW_TYPE as FAN_OUT
from temporal_threads.locks.server.observer import TableObserver
from temporal_threads.observe import labels
from temporal_threads.observe.record import snapshot
from temporal_threads.observe.record.journal import Work
from temporal_threads.observe.record.lock_table import TableRecorder
from temporal_threads.observe.record.recorder import Recorder
from temporal_threads.proto.observe_pb2 import TreeRequest
from temporal_threads.runtime import wire
from temporal_threads.runtime.interceptor import amended, run_being_set_up
from temporal_threads.runtime.run import NOWHERE, PLACE, Run
from temporal_threads.threads.tree import ThreadNode, Tree, look_here

ActivityInput = TypeVar("ActivityInput", StartActivityInput, StartLocalActivityInput)


class ObserveInbound(WorkflowInboundInterceptor):
    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        run = run_being_set_up()
        run.part(Tree).top.began = run.info.start_time.timestamp()
        run.observer = self._recorder = Recorder(run)
        run.replace_part(TableObserver, TableRecorder(run))

        def tree(request: RawValue = _WHOLE_TREE) -> RawValue:
            return wire.encode(snapshot.tree(run, wire.decode(request, TreeRequest)))

        def journal() -> RawValue:
            return wire.encode(snapshot.journal(run))

        workflow.set_query_handler(snapshot.TREE_QUERY, tree)
        workflow.set_query_handler(snapshot.JOURNAL_QUERY, journal)
        super().init(_ObserveOutbound(outbound, run, self._recorder))

    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
        if self._recorder.tracing:
            self._recorder.tracing.run_began()
        return await super().execute_workflow(input)


_WHOLE_TREE = wire.encode(TreeRequest())


class _ObserveOutbound(WorkflowOutboundInterceptor):
    """The commands of a run that has not used the library are noted, and pass as they are."""

    def __init__(self, next: WorkflowOutboundInterceptor, run: Run, recorder: Recorder) -> None:
        super().__init__(next)
        self._run = run
        self._recorder = recorder

    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        return self._start(super().start_activity, input)

    def start_local_activity(self, input: StartLocalActivityInput) -> workflow.ActivityHandle[Any]:
        return self._start(super().start_local_activity, input)

    def _start(
        self, start: Callable[[ActivityInput], workflow.ActivityHandle[Any]], input: ActivityInput
    ) -> workflow.ActivityHandle[Any]:
        if PLACE.get() is NOWHERE:
            return start(input)
        thread = look_here(self._run).thread
        if self._run.used:
            input = amended(input, summary=labels.summary(thread.info, input.summary))
        with self._within(thread):
            handle = start(input)
        self._recorder.journal.work_began(handle, Work(thread.path, "activity", input.activity))
        return handle

    async def start_child_workflow(
        self, input: StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        thread, tracing = look_here(self._run).thread, self._recorder.tracing
        if self._run.used:
            # The Web UI shows a summary in place of the type.
            kind = None if input.workflow == thread.name else labels.literal(input.workflow, 60)
            own = input.static_summary
            if own and input.workflow == FAN_OUT:
                # That is an activity's name, and not Markdown that the user wrote.
                own = labels.literal(own, 60)
            summary = labels.summary(thread.info, own or kind)
            input = amended(input, static_summary=summary)
        if tracing and thread.link:
            input = amended(input, headers={**input.headers, **tracing.header()})
        with self._within(thread):
            handle = await super().start_child_workflow(input)
        if not thread.link:
            work = Work(thread.path, "child_workflow", input.workflow, input.id)
            self._recorder.journal.work_began(handle, work)
        return handle

    def _within(self, thread: ThreadNode[Any]) -> AbstractContextManager[None]:
        tracing = self._recorder.tracing
        if tracing and self._run.used and thread.known_path is not None:
            return tracing.within(thread)
        return nullcontext()
