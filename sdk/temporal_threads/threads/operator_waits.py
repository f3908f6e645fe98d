"""Which threads of a run cannot go on until an operator acts. Continue-as-new waits for those."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Container, Iterator
from typing import Protocol

from temporalio import workflow

from temporal_threads.errors import ThreadInfo
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import resolve


class WaitingThread(Protocol):
    """What ``OperatorWaits`` needs of a thread, which is a ``ThreadNode``."""

    @property
    def info(self) -> ThreadInfo: ...
    def lineage(self) -> Iterator[object]: ...


class OperatorWaits:
    """The threads that an operator has paused, and those that await rescue.

    A child-workflow thread also counts while its workflow reports that it has such a thread.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._threads: dict[WaitingThread, None] = {}
        self._paused_by_parent = False
        self._changes = 0
        self._waiters: list[asyncio.Future[None]] = []
        self._listeners: list[Callable[[], None]] = []

    def __bool__(self) -> bool:
        return bool(self._threads)

    def first_under(self, threads: Container[object]) -> ThreadInfo | None:
        """Give the longest-waiting thread that is one of ``threads``, or a descendant of one."""
        for thread in self._threads:
            if any(each in threads for each in thread.lineage()):
                return thread.info
        return None

    def set_waiting(self, thread: WaitingThread, waiting: bool) -> None:
        if waiting == (thread in self._threads):
            return
        if waiting:
            self._threads[thread] = None
        else:
            del self._threads[thread]
        self._announce_change()
        for callback in self._listeners:
            callback()

    def set_paused_by_parent(self, paused: bool) -> None:
        """Note a pause of the whole run, which may be an operator's for all that the run knows."""
        self._paused_by_parent = paused
        self._announce_change()

    def when_threads_change(self, callback: Callable[[], None]) -> None:
        self._listeners.append(callback)

    def next_change(self) -> asyncio.Future[None]:
        """Give a future that is resolved when a wait next begins or ends."""
        waiter = self._run.loop.create_future()
        self._waiters.append(waiter)
        return waiter

    async def sleep_undisturbed(self, seconds: float) -> None:
        """Sleep until ``seconds`` have passed on end in which nothing waited for an operator."""
        while True:
            while self._threads or self._paused_by_parent:
                await self.next_change()
            changes = self._changes
            await workflow.sleep(seconds)
            if self._changes == changes:
                return

    def _announce_change(self) -> None:
        self._changes += 1
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            resolve(waiter)
