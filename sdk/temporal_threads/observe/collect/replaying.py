"""Answering the queries with no worker, by replaying a run's history in this process."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowHistory
from temporalio.worker import (
    ExecuteWorkflowInput,
    Interceptor,
    Plugin,
    Replayer,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from temporal_threads import compat
from temporal_threads.fanout.interceptor import WORKFLOW_TYPE as FAN_OUT
from temporal_threads.observe.code import clip
from temporal_threads.observe.collect.asking import Asker, NoAnswerError
from temporal_threads.observe.record import snapshot
from temporal_threads.proto import observe_pb2 as pb
from temporal_threads.runtime.run import Run, find_run

T = TypeVar("T")


class ReplayingAsker(Asker):
    """It tells of a run as its last completed workflow task left it, so also of a wedged one."""

    def __init__(self, client: Client, timeout: float, workflows: Sequence[type]) -> None:
        super().__init__(client, timeout)
        self._workflows = workflows
        # A replay is all processor time, and holds a whole run in memory.
        self._turn = asyncio.Lock()

    async def tree(self, run: WorkflowExecutionDescription, request: pb.TreeRequest) -> pb.Tree:
        return await self._replay(run, partial(snapshot.tree, request=request))

    async def journal(self, run: WorkflowExecutionDescription) -> pb.Journal:
        return await self._replay(run, snapshot.journal)

    async def _replay(self, run: WorkflowExecutionDescription, look: Callable[[Run], T]) -> T:
        types = {compat.workflow_type(cls) for cls in self._workflows}
        if not types & {run.workflow_type, None} and run.workflow_type != FAN_OUT:
            raise NoAnswerError(
                f"workflow {run.id} has the type {run.workflow_type}: add its module with --replay"
            )
        async with self._turn:
            handle = self.client.get_workflow_handle(run.id, run_id=run.run_id)
            history, last_task = _settled(await handle.fetch_history())
            if not last_task:
                raise NoAnswerError(f"workflow {run.id} has not completed a workflow task")
            looker = _Looker(last_task, look)
            config = self.client.config()
            # A worker inherits these from its client, and they may send commands.
            inherited = [i for i in config["interceptors"] if isinstance(i, Interceptor)]
            replayer = Replayer(
                workflows=self._workflows,
                interceptors=[looker, *inherited],
                plugins=[p for p in config["plugins"] if isinstance(p, Plugin)],
                header_codec_behavior=config["header_codec_behavior"],
                data_converter=self.client.data_converter,
                namespace=self.client.namespace,
                # The looks would count towards the two seconds of an activation.
                debug_mode=True,
            )
            result = await replayer.replay_workflow(history, raise_on_replay_failure=False)
        if result.replay_failure is not None or looker.seen is None:
            reason = clip(str(result.replay_failure), 300)
            raise NoAnswerError(f"workflow {run.id} does not replay on this code: {reason}")
        seen: T = looker.seen
        return seen


def _settled(history: WorkflowHistory) -> tuple[WorkflowHistory, int]:
    """Without the tasks after the last completed one, and the ID of the event that started it."""
    last_task, end = 0, None
    for index, event in enumerate(history.events):
        if started := event.workflow_task_completed_event_attributes.started_event_id:
            last_task, end = started, None
        elif end is None and event.HasField("workflow_task_scheduled_event_attributes"):
            end = index
    return WorkflowHistory(history.workflow_id, history.events[:end]), last_task


class _Looker(Interceptor):
    """A replayer takes no queries, and ends by unwinding every stack. But a condition is checked
    whenever nothing else can run, and so at the end of the last task."""

    def __init__(self, last_task: int, look: Callable[[Run], Any]) -> None:
        self._last_task = last_task
        self._look = look
        self.seen: Any = None

    def _check(self, run: Run) -> bool:
        if not run.dead and run.info.get_current_history_length() >= self._last_task:
            self.seen = self._look(run)
        return False

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        check = self._check

        class Inbound(WorkflowInboundInterceptor):
            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                run = find_run()
                run.loop.create_task(workflow.wait_condition(partial(check, run)))
                return await super().execute_workflow(input)

        return Inbound
