"""The tasks, threads and processes that a script or an activity starts under its own lease."""

from __future__ import annotations

import asyncio
from concurrent.futures import Future
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from temporal_threads.compat.task_work import listen_to_tasks

# Each task is mapped to the work of the leases that it runs under.
_WORK_OF: WeakKeyDictionary[asyncio.Task[Any], tuple[LeaseWork, ...]] = WeakKeyDictionary()


class LeaseWork:
    """What a lease's owner has started through its event loop, and what that has started in turn.

    Cancelling a task stops neither the thread or process that it awaits, nor the other branches of
    a ``gather`` that has failed. So the lease is released only once ``is_running`` is false.
    """

    def __init__(self) -> None:
        self._ended = self._left_normally = False
        self._tasks: WeakSet[asyncio.Task[Any]] = WeakSet()
        self._calls: dict[Future[Any], asyncio.Future[Any]] = {}
        self._processes: list[asyncio.SubprocessTransport] = []

    @property
    def is_running(self) -> bool:
        tasks = (task for task in self._tasks if not task.done())
        return bool(self._calls) or any(map(_is_alive, self._processes)) or any(tasks)

    def follow(self, task: asyncio.Task[Any]) -> None:
        """From now on, count what ``task`` starts."""
        others = (work for work in _WORK_OF.get(task, ()) if not work._left_normally)
        _WORK_OF[task] = (*(work for work in others if work is not self), self)

    def abandon(self) -> None:
        """Count nothing more, and wait for nothing."""
        self._ended = self._left_normally = True
        self._tasks.clear()
        self._calls.clear()
        self._processes.clear()

    def end(self, *, normally: bool) -> None:
        """Note that the owner has finished with the lease. Only the first call counts.

        What it leaves running at a normal end is a daemon, and free of the lease. A call that it
        gave up waiting for is not, because it meant that to stop. After any other end, the tasks
        are cancelled, and nothing is free.
        """
        if self._ended:
            return
        calls = self._calls.copy()
        if normally:
            stopping = [task for task in self._tasks if task.cancelling()]
            self.abandon()
            self._tasks.update(stopping)
            for call, awaited in calls.items():
                if awaited.cancelled():
                    self._keep_until_done(call, awaited)
        self._ended = True
        if (current := asyncio.current_task()) is not None:
            self._tasks.discard(current)
            _WORK_OF[current] = tuple(w for w in _WORK_OF.get(current, ()) if w is not self)
        for task in list(self._tasks):
            if not task.cancelling():
                task.cancel("the lease under which this task was started has ended")

    def kill_processes(self) -> None:
        for process in filter(_is_alive, self._processes):
            with suppress(OSError):
                process.kill()

    def _counts(self, starter: asyncio.Task[Any]) -> bool:
        """After the end, only the clean-up of the remaining tasks is under the lease."""
        return not self._ended or starter in self._tasks

    def _keep_until_done(self, call: Future[Any], awaited: asyncio.Future[Any]) -> None:
        self._calls[call] = awaited
        call.add_done_callback(lambda _: self._calls.pop(call, None))


class _Listener:
    """Adds whatever a task starts to the work of each lease that this task runs under."""

    def task_created(self, task: asyncio.Task[Any]) -> None:
        if over := _work_over_current_task():
            _WORK_OF[task] = over
            for work in over:
                work._tasks.add(task)

    def call_submitted(self, call: Future[Any], awaited: asyncio.Future[Any]) -> None:
        for work in _work_over_current_task():
            work._keep_until_done(call, awaited)

    def process_started(self, process: asyncio.SubprocessTransport) -> None:
        for work in _work_over_current_task():
            work._processes = [*filter(_is_alive, work._processes), process]


_LISTENER = _Listener()


def watch_current_task() -> None:
    """Make it possible to ``follow`` the current task. Call this in that task."""
    listen_to_tasks(_LISTENER)


def _work_over_current_task() -> tuple[LeaseWork, ...]:
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return ()
    return tuple(work for work in _WORK_OF.get(task, ()) if work._counts(task)) if task else ()


def _is_alive(process: asyncio.SubprocessTransport) -> bool:
    return process.get_returncode() is None
