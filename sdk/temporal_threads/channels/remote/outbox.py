"""The steps that a child has yet to send to its parent, and how many bytes it may send."""

from __future__ import annotations

import asyncio
from collections import deque
from dataclasses import dataclass

from temporal_threads import compat
from temporal_threads.channels.remote import messages
from temporal_threads.proto.channels_pb2 import Outcomes, Step, Steps
from temporal_threads.proto.threads_pb2 import AncestorRequest
from temporal_threads.runtime import wire
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import resolve
from temporal_threads.threads.child.ancestor_client import AncestorClient


@dataclass(eq=False)
class QueuedStep:
    """A step, which may grow until it has ``left``."""

    step: Step
    size: int
    unpaid: int
    """The bytes that the allowance must cover before it can leave."""
    delivered: asyncio.Future[None]
    left: bool = False


class Outbox:
    """Sends steps in order. All that are made in one workflow task go in one signal."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._most_bytes = run.part(Budget).max_payload
        self._queue: deque[QueuedStep] = deque()
        self._allowance = messages.FIRST_ALLOWANCE
        self._spent = 0
        self._awaits_allowance = False
        self._sender: asyncio.Task[None] | None = None
        self.request = AncestorRequest(
            id=messages.REQUEST_ID, operation=AncestorRequest.CHANNELS, caller=run.info.workflow_id
        )

    def add(self, step: Step, size: int, *, needs_allowance: bool = False) -> QueuedStep:
        """Queue ``step``. One that settles earlier work goes whatever the allowance."""
        unpaid = size if needs_allowance else 0
        queued = QueuedStep(step, size, unpaid, self._run.loop.create_future())
        self._queue.append(queued)
        self._send_soon()
        return queued

    def make_room_in(self, queued: QueuedStep, size: int) -> bool:
        """Let a step that has not left grow by ``size`` bytes, if they are allowed."""
        if size > self._allowance or queued.size + size > self._most_bytes:
            return False
        queued.size += size
        self._pay(size)
        return True

    def note_reply(self, outcomes: Outcomes) -> None:
        self._allowance += outcomes.more_bytes
        self._awaits_allowance &= not outcomes.covers_shortage
        self._send_soon()

    def drop_asks(self) -> list[int]:
        """Take out the asks that have not left, and give their IDs."""
        asks = [each.step.ask.id for each in self._queue if each.step.HasField("ask")]
        self._queue = deque(each for each in self._queue if not each.step.HasField("ask"))
        self._send_soon()
        return asks

    def _pay(self, size: int) -> None:
        self._allowance -= size
        self._spent += size

    def _send_soon(self) -> None:
        if self._queue and self._sender is None:
            self._sender = self._run.spawn_system_task(self._send_all())

    async def _send_all(self) -> None:
        while True:
            await compat.loop_idle()
            batch, shortage = self._take_batch(), self._new_shortage()
            if not batch and not shortage:
                break
            if not self._queue:
                last = batch[-1].size
                self._pay(max(0, self._allowance - messages.idle_allowance(last)))
            steps = Steps(
                steps=[each.step for each in batch],
                run_id=self._run.info.run_id,
                spent_bytes=self._spent,
                short_of_bytes=shortage,
            )
            self._spent = 0
            await self._run.part(AncestorClient).send(self.request, wire.encode_binary(steps))
            for each in batch:
                resolve(each.delivered)
        self._sender = None

    def _take_batch(self) -> list[QueuedStep]:
        batch: list[QueuedStep] = []
        size = 0
        while self._queue and self._queue[0].unpaid <= self._allowance:
            size += self._queue[0].size
            if batch and size > self._most_bytes:
                break
            batch.append(queued := self._queue.popleft())
            queued.left = True
            self._pay(queued.unpaid)
        return batch

    def _new_shortage(self) -> int:
        """Give the bytes to ask for, if the first step cannot leave and nobody has asked yet."""
        if self._awaits_allowance or not self._queue or self._queue[0].unpaid <= self._allowance:
            return 0
        self._awaits_allowance = True
        return min(sum(each.unpaid for each in self._queue), self._most_bytes) - self._allowance
