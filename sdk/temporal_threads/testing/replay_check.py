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
