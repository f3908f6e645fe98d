"""What a fan-out's workflow tells people about itself: its progress, and why it has made none."""

from __future__ import annotations

from temporalio import workflow

from temporal_threads.proto.fanout_pb2 import FanOutState, ProgressReply
from temporal_threads.runtime.run import Run


def describe_progress(state: FanOutState) -> ProgressReply:
    """Make the answer to the progress query."""
    job = state.job
    elapsed = workflow.time() - job.started_at
    progress = ProgressReply(
        name=job.work.activity,
        succeeded=state.succeeded,
        failed=state.failed,
        rate=(state.succeeded + state.failed) / elapsed if elapsed > 0 else 0,
    )
    if state.exhausted or job.HasField("total"):
        progress.total = state.loaded if state.exhausted else job.total
    return progress


def warn_if_unserved(run: Run, state: FanOutState) -> None:
    """Log a warning if no item has ended, and this worker lacks the activity that is awaited.

    This is not an error, because another worker may serve the activity, and be busy or starting.
    """
    job = state.job
    awaited = job.work if state.loaded else job.loader
    none_ended = not (state.succeeded or state.failed)
    if none_ended and awaited.activity not in run.settings.activity_types:
        workflow.logger.warning(
            "Nothing has come of %s() yet, and this worker does not serve it. Unless another "
            "worker on task queue %r does, add %s to the worker's activities",
            awaited.activity,
            awaited.task_queue or run.info.task_queue,
            awaited.activity + (".activity" if job.batched and state.loaded else ""),
        )
