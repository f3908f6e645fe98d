"""Finding out that a lock's workflow is on another fleet's task queue, which nobody serves.

A lock stays on the task queue of whoever started it, and cannot even end without a worker. The
server lists pollers for minutes after they have gone, so the test is whether a worker takes a task.
"""

from __future__ import annotations

import asyncio
import time

from temporalio.client import Client

from temporal_threads.client.lookup import describe, is_running
from temporal_threads.locks.delivery.messages import UNSERVED_QUEUE
from temporal_threads.runtime.tuning import Tuning
from temporal_threads.runtime.waker import WAKE_SIGNAL

_POLL_SECONDS = 0.1


class OtherQueues:
    """Checks locks before a worker asks them anything, and remembers for a while which are fine."""

    def __init__(self, task_queue: str, tuning: Tuning) -> None:
        self._task_queue = task_queue
        self._tuning = tuning
        self._fine_at: dict[str, float] = {}
        """When each lock was last found usable, in monotonic time. The oldest comes first."""
        self._stalled: dict[str, tuple[int, float]] = {}
        """For each lock whose task nobody has taken: which task, and when that was first seen."""

    async def refusal(self, client: Client, lock_id: str, stop_at: float) -> str | None:
        """Give why the lock cannot answer, or "" if nothing says so.

        Give None if that is not known by the monotonic time ``stop_at``. The next call goes on
        from there.
        """
        self._forget_old()
        woken = False
        while lock_id not in self._fine_at:
            lock = await describe(client, lock_id)
            if lock is None or not is_running(lock) or lock.task_queue == self._task_queue:
                break
            task = lock.raw_description.pending_workflow_task
            if not task.HasField("scheduled_time"):
                if woken:
                    break
                await client.get_workflow_handle(lock_id).signal(WAKE_SIGNAL)
                woken = True
                continue
            if task.HasField("started_time"):
                break
            now, scheduled = time.monotonic(), task.scheduled_time.ToNanoseconds()
            if self._stalled.get(lock_id, (None,))[0] != scheduled:
                self._stalled[lock_id] = scheduled, now
            if now - self._stalled[lock_id][1] >= self._tuning.server_patience_seconds:
                return (
                    f"{UNSERVED_QUEUE} {lock.task_queue!r}, which no worker serves, and this "
                    f"caller's lock_task_queue is {self._task_queue!r}. Give every caller the same "
                    f"one. Then serve {lock.task_queue!r} until the lock is idle, or terminate the "
                    f"workflow {lock_id!r}, whose successor keeps its holders"
                )
            if now >= stop_at:
                return None
            await asyncio.sleep(_POLL_SECONDS)
        self._stalled.pop(lock_id, None)
        self._fine_at.setdefault(lock_id, time.monotonic())
        return ""

    def _forget_old(self) -> None:
        # A lock that was just asked stays open for this long, so it cannot change its task queue.
        too_old = time.monotonic() - self._tuning.lock_idle_seconds
        while self._fine_at and self._fine_at[oldest := next(iter(self._fine_at))] < too_old:
            del self._fine_at[oldest]
