"""The messages that one workflow run sends to locks."""

from __future__ import annotations

import asyncio
from collections import deque

from temporalio import workflow

from temporal_threads.locks import protocol
from temporal_threads.locks.delivery.messages import DELIVERIES_PER_CALL, Delivery, delivery_of
from temporal_threads.locks.delivery.workflow import deliver_from_workflow
from temporal_threads.locks.in_workflow.task_boundary import TaskBoundary
from temporal_threads.locks.protocol import Address
from temporal_threads.proto.locks_pb2 import Custody, Extend, Release, Report
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.skipped_time import time_is_skipped
from temporal_threads.runtime.timers import SHORTEST_TIMER_SECONDS
from temporal_threads.runtime.waiting import resolve

_LONGEST_REPEAT_SECONDS = 3600.0
# Answers are buffered while the workflow task that asked is open, and the server fails a task that
# has more than 100 events buffered behind it. Its retry would then ask all over again.
_DELIVERIES_PER_TASK = 50


def next_repeat_seconds(previous: float) -> float:
    """Give the pause before a message is sent yet again. It doubles each time, up to an hour."""
    if previous * 2 > _LONGEST_REPEAT_SECONDS and time_is_skipped():
        return previous * 2
    return min(previous * 2, _LONGEST_REPEAT_SECONDS)


class LockOutbox:
    """Sends one run's messages to locks, in one of two ways.

    ``deliver`` uses a local activity, which can start a lock that is not running. Its message
    leaves before the workflow task commits, and cannot be taken back if that task fails.
    ``signal`` uses a command, which takes effect only if the task commits. A release has to go
    that way, because the retry of a failed task would run the code under the lease again.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._queue: deque[tuple[Delivery, asyncio.Future[str]]] = deque()
        self._delivering = False
        self._boundary = run.part(TaskBoundary)

    def deliver(self, delivery: Delivery) -> asyncio.Future[str]:
        """Queue a signal-with-start. The future gives why it was refused, or "" once it is sent."""
        refusal: asyncio.Future[str] = self._run.loop.create_future()
        self._queue.append((delivery, refusal))
        if not self._delivering:
            self._delivering = True
            self._run.spawn_system_task(self._deliver_queued())
        return refusal

    def deliver_apart(self, delivery: Delivery) -> asyncio.Future[str]:
        """``deliver`` a message that may be answered, so that no replay has the answer first."""
        self._boundary.keep()
        return self.deliver(delivery)

    async def signal(
        self, address: Address, message: Release | Extend | Report | Custody, *, hurry: bool = False
    ) -> str:
        """Signal the lock by a command, and fall back on ``deliver`` if that fails.

        ``hurry`` says that another caller waits for the effect of this message. The result is ""
        if the lock has it, and otherwise says why it was refused and is being repeated.
        """
        lock_id, waker = address.lock_id, self._run.settings.waker
        sending = waker.send(lock_id, protocol.signal_for(message), hurry=hurry)
        if await self._boundary.follow_signal(sending):
            return ""
        # The task that sent the command has committed by now, so a local activity is safe.
        delivery = delivery_of(address, message)
        if refusal := await self.deliver_apart(delivery):
            workflow.logger.warning("Lock %r takes no signal now: %s", lock_id, refusal)
            self._run.spawn_system_task(self._repeat_until_accepted(delivery))
        return refusal

    async def _repeat_until_accepted(self, delivery: Delivery) -> None:
        """Keep sending a message that the server has refused.

        A lock that no worker serves can reach the server's limit on signals. It takes signals
        again once a worker has continued it as new.
        """
        pause = self._run.settings.tuning.first_repeat_seconds
        while True:
            await workflow.sleep(pause)
            if not await self.deliver_apart(delivery):
                return
            pause = next_repeat_seconds(pause)

    async def _deliver_queued(self) -> None:
        # Only one local activity runs at a time, as several could end in another order on replay.
        in_this_task = 0
        while self._queue:
            if in_this_task >= _DELIVERIES_PER_TASK and ReplayGate.LEASES.is_open():
                await workflow.sleep(SHORTEST_TIMER_SECONDS)
                self._boundary.keep()
                in_this_task = 0
            count = min(len(self._queue), DELIVERIES_PER_CALL)
            in_this_task += count
            batch = [self._queue.popleft() for _ in range(count)]
            deliveries = [delivery for delivery, _ in batch]
            refusals = await deliver_from_workflow(deliveries, self._boundary.keep)
            for (_, future), refusal in zip(batch, refusals, strict=True):
                resolve(future, refusal)
        self._delivering = False
