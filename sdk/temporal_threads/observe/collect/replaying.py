"""Answering the library's queries without a worker, by replaying a history in this process."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from temporalio import workflow
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowHistory
from temporalio.worker import (
    ExecuteWorkflowInput,
    Interceptor,
    Replayer,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from temporal_threads import compat
from temporal_threads.channels.carry.pages import WORKFLOW_TYPE as SIGNAL_PAGE
from temporal_threads.client import events
from temporal_threads.client.replay import replayer_options
from temporal_threads.fanout.names import WORKFLOW_TYPE as FAN_OUT
from temporal_threads.observe.collect.queries import NoAnswerError, RunQuerier
from temporal_threads.observe.record import snapshot
from temporal_threads.proto import observe_pb2 as pb
from temporal_threads.runtime.run import Run, find_run
from temporal_threads.runtime.text import clip

T = TypeVar("T")


class ReplayingQuerier(RunQuerier):
    """Answers queries by replaying each run's history on the classes in ``workflows``.

    An answer shows the run as its last completed workflow task left it, so it is also available for
    a run whose current task keeps failing. A run of any other type, except the library's own
    fan-out, raises ``NoAnswerError``.
    """

    def __init__(self, client: Client, timeout: float, workflows: Sequence[type]) -> None:
        super().__init__(client, timeout)
        self._workflows = workflows
        # Replays run one at a time, because each is bound by the CPU and holds a run in memory.
        self._one_replay = asyncio.Lock()

    async def tree(
        self, run: WorkflowExecutionDescription, request: pb.TreeRequest
    ) -> pb.TreeAnswer:
        return await self._replay(run, partial(snapshot.tree, request=request))

    async def journal(self, run: WorkflowExecutionDescription) -> pb.JournalAnswer:
        return await self._replay(run, snapshot.journal)

    async def _replay(self, run: WorkflowExecutionDescription, read: Callable[[Run], T]) -> T:
        types = {compat.workflow_type(cls) for cls in self._workflows}
        if not types & {run.workflow_type, None} and run.workflow_type not in (
            FAN_OUT,
            SIGNAL_PAGE,
        ):
            raise NoAnswerError(
                f"workflow {run.id} has the type {run.workflow_type}: add its module with --replay"
            )
        async with self._one_replay:
            handle = self.client.get_workflow_handle(run.id, run_id=run.run_id)
            completed = events.through_last_completed_task(await handle.fetch_history())
            if not completed:
                raise NoAnswerError(f"workflow {run.id} has not completed a workflow task")
            probe = _FinalStateProbe(_last_task_start(completed), read)
            options = replayer_options(self.client, {"workflows": self._workflows})
            options["interceptors"] = [probe, *options["interceptors"]]
            # This turns off the deadlock detector, whose two seconds the probe would use up.
            options["debug_mode"] = True
            result = await Replayer(**options).replay_workflow(
                WorkflowHistory(run.id, completed), raise_on_replay_failure=False
            )
        if result.replay_failure is not None or probe.state is None:
            reason = clip(str(result.replay_failure), 300)
            raise NoAnswerError(f"workflow {run.id} does not replay on this code: {reason}")
        return probe.state


def _last_task_start(history: Sequence[HistoryEvent]) -> int:
    """Return the ID of the event that started the last completed workflow task."""
    return max(each.workflow_task_completed_event_attributes.started_event_id for each in history)


class _FinalStateProbe(Interceptor, Generic[T]):
    """A replayer's interceptor that sets ``state`` to ``read(run)`` at the end of the last task.

    A replayer accepts no queries, and it unwinds every stack before it returns. But a workflow's
    conditions are checked whenever nothing else can run, so the probe reads the run from a
    condition that never becomes true. The last reading is the one that counts.
    """

    def __init__(self, last_task_start: int, read: Callable[[Run], T]) -> None:
        self._last_task_start = last_task_start
        self._read = read
        self.state: T | None = None

    def _condition(self, run: Run) -> bool:
        if not run.evicted and run.info.get_current_history_length() >= self._last_task_start:
            self.state = self._read(run)
        return False

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        condition = self._condition

        class ProbeInbound(WorkflowInboundInterceptor):
            """Starts the task that waits for the probe's condition."""

            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                run = find_run()
                run.loop.create_task(workflow.wait_condition(partial(condition, run)))
                return await super().execute_workflow(input)

        return ProbeInbound
