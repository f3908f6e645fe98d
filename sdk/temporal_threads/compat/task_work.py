"""Seeing the tasks, threads and processes that the tasks of a script's event loop start."""

from __future__ import annotations

import asyncio
from concurrent.futures import Future
from typing import Any, Protocol

from temporal_threads.compat import loop_calls
from temporal_threads.compat.tasks import on_task_created

_MARK = "_temporal_threads_sees_tasks"


class TaskWorkListener(loop_calls.LoopCallListener, Protocol):
    """Is told of new tasks too. Each call comes in the code that starts the work."""

    def task_created(self, task: asyncio.Task[Any]) -> None: ...


class _BothListeners:
    """Adds a listener to one that a context has already, such as its activity's."""

    def __init__(self, *listeners: loop_calls.LoopCallListener | None) -> None:
        self._listeners = list(filter(None, listeners))

    def call_submitted(self, call: Future[Any], awaited: asyncio.Future[Any]) -> None:
        for listener in self._listeners:
            listener.call_submitted(call, awaited)

    def process_started(self, process: asyncio.SubprocessTransport) -> None:
        for listener in self._listeners:
            listener.process_started(process)


def listen_to_tasks(listener: TaskWorkListener) -> None:
    """Tell ``listener`` of this loop's new tasks, and of this context's threads and processes.

    Every call has to pass the same listener.
    """
    loop = asyncio.get_running_loop()
    if not hasattr(loop, _MARK):
        on_task_created(loop, listener.task_created)
        setattr(loop, _MARK, True)
    present = loop_calls.current_listener()
    loop_calls.listen_to_loop_calls(
        present if isinstance(present, _BothListeners) else _BothListeners(present, listener)
    )
