"""Having a failed thread wait for an operator, who retries it, skips it or lets it fail."""

from __future__ import annotations

import asyncio
from typing import Any

from temporalio import workflow

from temporal_threads.runtime.driver import WaitReason, checkpoint
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import park
from temporal_threads.threads.steering import Rescue, Verdict
from temporal_threads.threads.tree import AnyThread, current_scope

RESCUE_WAIT = WaitReason("rescue", "an operator: thread retry, thread skip or thread fail")

# Formatting a thousand tracebacks can take the two seconds that a workflow task has.
_TRACEBACKS_PER_TASK = 20


class _RescueLog:
    """Logs each failure that awaits rescue, and the first few of a workflow task in full."""

    def __init__(self, run: Run) -> None:
        self._task_time = self._count = 0

    def warn(self, thread: AnyThread, error: BaseException) -> None:
        if (now := workflow.time_ns()) != self._task_time:
            self._task_time, self._count = now, 0
        self._count += 1
        in_full = error if self._count <= _TRACEBACKS_PER_TASK else None
        workflow.logger.warning(
            "%s failed, and awaits rescue: %r", thread.info, error, exc_info=in_full
        )


async def rescue(error: BaseException) -> Any:
    """Have a failed thread wait for an operator's decision. Pass it as ``on_failure=rescue``.

    The workflow logs a warning, and the thread's status is ``awaiting_rescue`` until
    ``temporal-threads thread`` or ``ThreadControl`` retries it, skips it or lets it fail.

    A cancel also ends the wait, and the thread then counts as cancelled. So a background thread
    waits only until its parent returns, and fails its parent only if the operator lets it fail. A
    thread does not continue as new while one of its descendants awaits rescue.

    Your own failure handler may await ``rescue(error)`` too. The call returns the result of a skip,
    raises ``error`` for a fail, and cancels your handler for a retry.

    Raises:
        RuntimeError: The caller is not a failure handler, or is already waiting in ``rescue``.
    """
    handler = current_scope().thread
    failed = handler.parent
    if not handler.is_failure_handler or failed is None or failed.steering.rescue is not None:
        raise RuntimeError(
            f"{handler.info} cannot call rescue(): pass on_failure=rescue to spawn(), or await it "
            "in a failure handler, one call at a time"
        )
    return await wait_for_operator(failed, error)


async def wait_for_operator(thread: AnyThread, error: BaseException) -> Any:
    """Do what ``rescue`` says for the failed ``thread``, in its own task or in its handler's."""
    if thread.cancel_requested:
        # Whoever cancelled the thread waits for its end, and does not want it to run again.
        raise error
    checkpoint(thread.run)
    waiting = Rescue(error)
    thread.steering.begin_rescue(waiting)
    thread.run.part(_RescueLog).warn(thread, error)
    try:
        await park(thread.run, [(waiting.decided, None)], reason=lambda: RESCUE_WAIT)
    finally:
        if thread.steering.rescue is waiting and thread.run.alive():
            thread.steering.end_rescue(None)
    if waiting.verdict is Verdict.SKIP:
        return waiting.result
    if waiting.verdict is Verdict.FAIL:
        raise error
    raise asyncio.CancelledError
