"""Replaying a test's histories, each with the options of the worker that ran it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from temporalio.client import Client, WorkflowHistory

from temporal_threads import compat
from temporal_threads.client import events
from temporal_threads.client.events import RunKey
from temporal_threads.client.replay import (
    Divergence,
    ReplayChecker,
    ReplayFailed,
    has_progress,
    replayer_options,
)
from temporal_threads.testing.run_registry import RunRegistry, WorkerRecord
from temporal_threads.worker.plugin import ThreadsPlugin


async def check_replay(
    histories: Mapping[RunKey, WorkflowHistory],
    *,
    client: Client,
    plugin: ThreadsPlugin,
    registry: RunRegistry,
    other_workflows: Sequence[type],
) -> None:
    """Raise ``ReplayFailed`` unless the code reproduces every one of ``histories``.

    A run whose type no worker in ``registry`` has is replayed with ``other_workflows``.
    """
    other_process = WorkerRecord(replayer_options(client, {"workflows": other_workflows}))
    by_worker: dict[WorkerRecord, list[WorkflowHistory]] = defaultdict(list)
    locks = []
    for run, history in histories.items():
        history = _without_false_continuation(history, histories)
        if not has_progress(history):
            continue
        if worker := registry.worker_for(run, events.workflow_type(history)):
            by_worker[worker].append(history)
        elif events.start_of(history).task_queue.name == plugin.lock_task_queue:
            locks.append(history)
        else:
            by_worker[other_process].append(history)
    if locks:
        # To save starting a replayer, the locks share that of a worker. It must have none of the
        # user's interceptors or plugins, because the locks did not run with those.
        shared = next(filter(_has_only_our_plugin, by_worker), None)
        by_worker[shared or WorkerRecord({"workflows": [], "plugins": [plugin]})] += locks
    found: list[Divergence] = []
    for worker, group in by_worker.items():
        found += await _divergences(worker, group)
    if found:
        raise ReplayFailed(found) from found[0].error


def _without_false_continuation(
    history: WorkflowHistory, histories: Mapping[RunKey, WorkflowHistory]
) -> WorkflowHistory:
    """Cut off a run's last task if the time-skipping server has recorded it as continue-as-new.

    It does so for a run that is retried, or that a cron schedule follows, and no code replays that.
    """
    closing, start = history.events[-1], events.start_of(history)
    if events.kind_of(closing) != "workflow_execution_continued_as_new":
        return history
    following = histories.get((history.workflow_id, events.next_run_id(closing)))
    is_retried = following is not None and events.start_of(following).attempt > start.attempt
    if not (is_retried or start.cron_schedule):
        return history
    completed = closing.workflow_execution_continued_as_new_event_attributes
    return WorkflowHistory(
        history.workflow_id, history.events[: completed.workflow_task_completed_event_id - 1]
    )


def _has_only_our_plugin(worker: WorkerRecord) -> bool:
    return not worker.options["interceptors"] and not worker.options["plugins"][1:]


async def _divergences(
    worker: WorkerRecord, histories: Sequence[WorkflowHistory]
) -> list[Divergence]:
    # The sandbox validates each class by importing its module again, which costs more than a
    # replay, so only the classes in use are registered. None is the type of a dynamic workflow.
    needed = {None, *map(events.workflow_type, histories)}
    options = worker.options.copy()
    options["workflows"] = [c for c in options["workflows"] if compat.workflow_type(c) in needed]
    async with ReplayChecker.open(**options) as replay:
        return [found for history in histories if (found := await replay.divergence(history))]
