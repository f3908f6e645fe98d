"""Several requests to one pool, which it grants together."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Sequence

from temporalio import workflow

from temporal_threads.locks.in_workflow.checksums import checksum
from temporal_threads.locks.in_workflow.request import AnswerKind, LockAnswer, LockRequest
from temporal_threads.locks.protocol.terms import in_group
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import Unserved, WaitQueue, park


def with_group_id(parts: Sequence[Request]) -> Sequence[Request]:
    """Give the terms of a new group. Terms that are of no group, or name theirs, stay as they are.

    A workflow task that fails and is retried may draw the same random ID for another group, so the
    ID includes a checksum of all the terms.
    """
    if not parts[0].HasField("group") or parts[0].group.id:
        return parts
    ending = zlib.crc32("".join(map(checksum, parts)).encode())
    return in_group(parts, f"{workflow.uuid4().hex[:16]}{ending:08x}")


class RequestGroup:
    """The requests that one caller waits for. Most callers have only one.

    The caller is woken once: when all of them have been granted, or when any has another answer.
    """

    def __init__(self, run: Run, requests: Sequence[LockRequest]) -> None:
        self.requests = requests
        self._run = run
        self._waiters: WaitQueue[None, LockAnswer] = WaitQueue()
        self._not_granted = len(requests)
        if len(requests) > 1:
            for request in requests:
                request.answer_through(self._waiters, self._on_granted)

    @property
    def telling(self) -> LockRequest:
        """The request to describe in an error: one that was granted, if any was."""
        return next((each for each in self.requests if each.was_granted), self.requests[0])

    async def next_answer(self, deadline: float | None) -> LockAnswer | Unserved:
        """Wait as ``LockRequest.next_answer`` does."""
        if len(self.requests) == 1:
            return await self.requests[0].next_answer(deadline)
        return await park(self._run, [(self._waiters, None)], deadline)

    def release(self) -> asyncio.Future[None]:
        """Release or withdraw every request. The future is done once all that has been sent."""
        sent = [request.release() for request in self.requests]
        return sent[0] if len(sent) == 1 else self._run.spawn_system_task(_all_of(sent))

    def _on_granted(self) -> None:
        self._not_granted -= 1
        granted = LockAnswer(AnswerKind.GRANTED)
        if not self._not_granted and not self._waiters.wake_one(granted, pass_over_paused=True):
            # A paused caller must not keep others from the pool. It asks again when it resumes.
            self.release()


async def _all_of(futures: Sequence[asyncio.Future[None]]) -> None:
    await asyncio.wait(futures)
