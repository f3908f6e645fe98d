"""Saying which thread each activity, child workflow and timer belongs to.

It is said three times: in the command's summary for the Web UI, in the journal for the queries,
and in the span that the command is traced under. The commands of a run that has not used the
library are noted in the journal, and go out as they are.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from temporalio.worker import StartActivityInput, StartChildWorkflowInput, StartLocalActivityInput

from temporal_threads.fanout.names import WORKFLOW_TYPE as FAN_OUT
from temporal_threads.observe import labels
from temporal_threads.observe.record.journal import Journal, PendingWork
from temporal_threads.observe.record.tracing import Tracing
from temporal_threads.runtime.place import current_place
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import AnyThread, scope_of_caller

ActivityInput = TypeVar("ActivityInput", StartActivityInput, StartLocalActivityInput)


class CommandRecorder:
    """What the workflow interceptor calls for each command, to say whose it is."""

    def __init__(self, run: Run, tracing: Tracing | None) -> None:
        self._run = run
        self._tracing = tracing
        self._journal = run.part(Journal)

    def run_began(self) -> None:
        """Call this in the run method's task, before the workflow's code."""
        if self._tracing:
            self._tracing.run_began()

    def label_activity(self, input: ActivityInput) -> ActivityInput:
        if current_place() is None or not self._run.used:
            return input
        return replace(input, summary=labels.summary(self._caller().info, input.summary))

    def tracing_activity(self) -> AbstractContextManager[None]:
        return nullcontext() if current_place() is None else self.tracing_child()

    def activity_started(self, handle: asyncio.Future[Any], activity: str) -> None:
        if current_place() is not None:
            self._journal.work_began(handle, PendingWork(self._caller().path, "activity", activity))

    def label_child(self, input: StartChildWorkflowInput) -> StartChildWorkflowInput:
        """Add the summary. A child-workflow thread is also told its span, in a header."""
        thread = self._caller()
        if self._run.used:
            # The Web UI shows a summary in place of the type, so the summary has to include it.
            kind = None if input.workflow == thread.name else labels.literal(input.workflow, 60)
            own = input.static_summary
            if own and input.workflow == FAN_OUT:
                # A fan-out's summary is an activity's name, and not Markdown that the user wrote.
                own = labels.literal(own, 60)
            input = replace(input, static_summary=labels.summary(thread.info, own or kind))
        if self._tracing and thread.child_workflow_id:
            input = replace(input, headers={**input.headers, **self._tracing.header()})
        return input

    def tracing_child(self) -> AbstractContextManager[None]:
        """Give a block in which the calling thread's span is the current one."""
        if self._tracing and self._run.used and (thread := self._caller()).in_tree:
            return self._tracing.within(thread)
        return nullcontext()

    def plain_child_started(
        self, handle: asyncio.Future[Any], input: StartChildWorkflowInput
    ) -> None:
        work = PendingWork(self._caller().path, "child_workflow", input.workflow, input.id)
        self._journal.work_began(handle, work)

    def start_timer(
        self, start: Callable[[str | None], asyncio.TimerHandle], own: str | None, delay: float
    ) -> asyncio.TimerHandle:
        """Call ``start`` with the summary for a timer, whose caller gave the summary ``own``."""
        if current_place() is None or self._run.info.workflow_type == FAN_OUT:
            return start(own or labels.HOUSEKEEPING)
        thread = self._caller().info
        # The Web UI shows a summary in place of the length, so the summary has to include it.
        timer = start(labels.summary(thread, own or labels.timer(delay)))
        self._journal.timer_began(thread.path, timer)
        return timer

    def _caller(self) -> AnyThread:
        return scope_of_caller(self._run).thread
