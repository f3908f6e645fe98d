"""The one line over which all the callers in a process talk to a rate limit."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import islice
from typing import ClassVar

from temporalio.client import Client

from temporal_threads.compat import os_threads
from temporal_threads.locks.background import start_in_background
from temporal_threads.locks.delivery.takes import TakeSender
from temporal_threads.locks.in_process.hosting import plugin_of, serving_locks
from temporal_threads.locks.in_process.refusals import despite_refusals
from temporal_threads.locks.protocol import LAB_VERSION, Address
from temporal_threads.locks.protocol.rates import MAX_TAKES_PER_UPDATE
from temporal_threads.proto.locks_pb2 import Notice, Release, Request, Takes

logger = logging.getLogger(__name__)

# A withdrawal that is not confirmed costs little, as the rate limit soon passes a silent waiter.
_WITHDRAWAL_SECONDS = 2.0
_EXIT_SECONDS = 5.0

_Queued = tuple[Request | Release, "asyncio.Future[Notice]"]


class RateLink:
    """Sends a process's requests to one rate limit, and serves the lock task queue meanwhile.

    The server keeps only ten updates of a workflow open. So a link has one under way at a time,
    and the next carries all that has been asked meanwhile. A link outlasts its last caller by
    ``rate_linger_seconds``. All of it runs on the background loop.
    """

    _open: ClassVar[dict[tuple[int, str, str, str], RateLink]] = {}
    _tasks: ClassVar[set[asyncio.Task[None]]] = set()
    _closes_at_exit: ClassVar[bool] = False

    def __init__(self, client: Client, plain: Callable[[], Client], address: Address) -> None:
        plugin = plugin_of(client)
        self._key = _key_of(client, address)
        self._tuning = plugin.tuning
        self._sender = TakeSender(plain, address, plugin.lock_task_queue, plugin.tuning)
        self._queue: deque[_Queued] = deque()
        self._has_queued = asyncio.Event()
        self._withdrawn = asyncio.Event()
        """Set and replaced at each withdrawal, after which the other callers' turns come sooner."""
        self._users = 0
        self._closing: asyncio.TimerHandle | None = None
        self._failure: Exception | None = None
        self._task = asyncio.create_task(self._serve(client))
        self._tasks.add(self._task)
        self._task.add_done_callback(self._tasks.discard)

    @classmethod
    @asynccontextmanager
    async def shared(
        cls, client: Client, plain: Callable[[], Client], address: Address
    ) -> AsyncIterator[RateLink]:
        """Give the link for this connection and rate limit. ``plain`` gives the client to call."""
        if not cls._closes_at_exit:
            cls._closes_at_exit = True
            os_threads.before_exit(cls._close_at_exit)
        key = _key_of(client, address)
        link = cls._open[key] = cls._open.get(key) or cls(client, plain, address)
        link._users += 1
        if link._closing is not None:
            link._closing.cancel()
        try:
            yield link
        finally:
            link._users -= 1
            if not link._users:
                linger = link._tuning.rate_linger_seconds
                link._closing = asyncio.get_running_loop().call_later(linger, link._close)

    async def take(
        self, request: Request, wait_timeout: float | None, give_up: asyncio.Event
    ) -> Notice | None:
        """Give the last answer to ``request``. A grant is given once its tokens may be used.

        After ``wait_timeout``, or once ``give_up`` is set, withdraw the request and give None.
        """
        asking = asyncio.create_task(self._ask_until_answered(request))
        giving_up = asyncio.create_task(give_up.wait())
        either = [asking, giving_up]
        await asyncio.wait(either, timeout=wait_timeout, return_when=asyncio.FIRST_COMPLETED)
        giving_up.cancel()
        if asking.done():
            return asking.result()
        asking.cancel()
        sent = self._send(Release(version=LAB_VERSION, id=request.id, unused=True))
        sent.add_done_callback(self._after_withdrawal)
        await asyncio.wait([sent], timeout=_WITHDRAWAL_SECONDS)
        return None

    async def _ask_until_answered(self, request: Request) -> Notice:
        """Give the last answer, whose ``wait_ms`` is the sum of the waits in all the answers."""
        waits_ms = 0
        while True:
            withdrawn = self._withdrawn
            answer = await self._send(request)
            waits_ms += answer.wait_ms
            if answer.kind != Notice.WAITING:
                await asyncio.sleep(answer.wait_ms / 1000)
                answer.wait_ms = waits_ms
                return answer
            with suppress(TimeoutError):
                await asyncio.wait_for(withdrawn.wait(), answer.wait_ms / 1000)

    def _after_withdrawal(self, sent: asyncio.Future[Notice]) -> None:
        if error := sent.exception():
            logger.warning("A request for tokens was not withdrawn, and will lapse: %s", error)
        self._withdrawn.set()
        self._withdrawn = asyncio.Event()

    def _send(self, message: Request | Release) -> asyncio.Future[Notice]:
        answer: asyncio.Future[Notice] = asyncio.get_running_loop().create_future()
        if self._failure is not None:
            answer.set_exception(self._failure)
        else:
            self._queue.append((message, answer))
            self._has_queued.set()
        return answer

    async def _serve(self, client: Client) -> None:
        try:
            async with serving_locks(client):
                while await self._has_queued.wait():
                    await self._send_queued()
        except Exception as error:
            self._failure = error
            self._forget()
            for _, answer in self._queue:
                if not answer.done():
                    answer.set_exception(error)

    async def _send_queued(self) -> None:
        """Make one update. Its messages stay queued until they are answered."""
        self._queue = deque(each for each in self._queue if not each[1].done())
        if not (batch := list(islice(self._queue, MAX_TAKES_PER_UPDATE))):
            self._has_queued.clear()
            return
        takes = Takes(
            version=LAB_VERSION,
            withdrawals=[message for message, _ in batch if isinstance(message, Release)],
            requests=[message for message, _ in batch if isinstance(message, Request)],
        )
        if (answers := await despite_refusals(lambda: self._sender.send(takes))) is None:
            return
        notices = iter(answers.notices)
        for message, answer in batch:
            notice = next(notices) if isinstance(message, Request) else Notice()
            if not answer.done():
                answer.set_result(notice)

    def _forget(self) -> None:
        if self._open.get(self._key) is self:
            del self._open[self._key]

    def _close(self) -> None:
        self._forget()
        if not self._task.cancelling():
            self._task.cancel()

    @classmethod
    def _close_at_exit(cls) -> None:
        """Stop serving in order, or a lock's next task would wait for this process."""

        async def close_all() -> None:
            for link in [link for link in cls._open.values() if not link._users]:
                link._close()
            if closing := [task for task in cls._tasks if task.cancelling()]:
                await asyncio.wait(closing)

        if cls._tasks:
            with suppress(TimeoutError, RuntimeError):
                start_in_background(close_all()).result(_EXIT_SECONDS)


def _key_of(client: Client, address: Address) -> tuple[int, str, str, str]:
    task_queue = plugin_of(client).lock_task_queue
    return id(client.service_client), client.namespace, task_queue, address.lock_id
