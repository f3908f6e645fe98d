"""What a fan-out's workflow tells people about itself: its progress, and what holds it up."""

from __future__ import annotations

from temporalio import workflow

from temporal_threads.fanout.workflow.parts import FanOutParts
from temporal_threads.proto.fanout_pb2 import FanOutState, ProgressReply
from temporal_threads.runtime.driver import WaitReason
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import LocalTree


def describe_progress(run: Run, state: FanOutState, parts: FanOutParts) -> ProgressReply:
    """Make the answer to the progress query."""
    job = state.job
    elapsed = workflow.time() - job.started_at
    # A run that has handed over has counted its own items among those that run elsewhere.
    running = (
        state.lineage.running_elsewhere if parts.courier.forwards else parts.dispatcher.slots_in_use
    )
    progress = ProgressReply(
        name=job.threads.name or job.work.activity,
        succeeded=state.succeeded,
        failed=state.failed,
        rate=(state.succeeded + state.failed) / elapsed if elapsed > 0 else 0,
        version=job.version,
        paused=state.paused,
        thread_is_paused=run.part(LocalTree).top.paused,
        concurrency=parts.bounds.concurrency,
        max_concurrency=parts.bounds.max_concurrency,
        running=running,
        retrying=parts.backlog.retry_count,
        has_threads=job.HasField("threads"),
        first_id=state.lineage.first_id,
        handed_over=parts.courier.forwards,
        leader_id=parts.courier.leader_id,
    )
    if state.exhausted or job.HasField("total"):
        progress.total = state.loaded if state.exhausted else job.total
    return progress


def describe_wait(state: FanOutState, parts: FanOutParts) -> WaitReason:
    """Say what the coordinator is waiting for, as ``temporal-threads tree`` shows it."""
    if parts.courier.forwards:
        what = "its last items" if parts.dispatcher.running else "the rest of the fan-out"
        what += ", after a hand-over"
    elif state.paused:
        what = "an operator: fan-out resume"
    elif parts.caller.awaiting_acknowledgement and not parts.dispatcher.running:
        what = "its caller"
    elif retrying := parts.backlog.retry_count:
        what = f"its items, with {retrying:,} to retry"
    else:
        what = "its items"
    return WaitReason("fan_out", what)


def warn_if_unserved(run: Run, state: FanOutState) -> None:
    """Log a warning if no item has ended, and this worker lacks the activity that is awaited.

    This is not an error, because another worker may serve the activity, and be busy or starting.
    """
    job = state.job
    awaited = job.work if state.loaded else job.loader
    none_ended = not (state.succeeded or state.failed)
    if (
        none_ended
        and not (state.loaded and job.HasField("threads"))
        and awaited.activity not in run.settings.activity_types
    ):
        workflow.logger.warning(
            "Nothing has come of %s() yet, and this worker does not serve it. Unless another "
            "worker on task queue %r does, add %s to the worker's activities",
            awaited.activity,
            awaited.task_queue or run.info.task_queue,
            awaited.activity + (".activity" if job.batched and state.loaded else ""),
        )
