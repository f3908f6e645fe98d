"""Seeing the threads and processes that code starts through its event loop.

asyncio has no hook for this. But ``asyncio.to_thread``, ``asyncio.create_subprocess_exec`` and
temporalio's sync activities all look their method up on the loop, where it can be replaced.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Executor, Future
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

from temporal_threads.compat.popen_calls import popen_unheard


class LoopCallListener(Protocol):
    """Is told of the work that the tasks of one context hand to threads and processes."""

    def call_submitted(self, call: Future[Any], awaited: asyncio.Future[Any]) -> None:
        """``call`` is done once the function has ended. ``awaited`` may be cancelled sooner."""

    def process_started(self, process: asyncio.SubprocessTransport) -> None: ...


_LISTENER: ContextVar[LoopCallListener | None] = ContextVar("loop_call_listener", default=None)
_MARK = "_temporal_threads_listens"


def current_listener() -> LoopCallListener | None:
    return _LISTENER.get()


def listen_to_loop_calls(listener: LoopCallListener) -> None:
    """Tell ``listener`` of the calls that this task makes, and the tasks that it starts."""
    loop: Any = asyncio.get_running_loop()
    if not hasattr(loop, _MARK):
        loop.run_in_executor = partial(_run_in_executor, loop.run_in_executor)
        loop.subprocess_exec = partial(_start_process, loop.subprocess_exec)
        loop.subprocess_shell = partial(_start_process, loop.subprocess_shell)
        setattr(loop, _MARK, True)
    _LISTENER.set(listener)


def _run_in_executor(
    original: Callable[..., asyncio.Future[Any]],
    executor: Executor | None,
    func: Callable[..., Any],
    *args: Any,
) -> asyncio.Future[Any]:
    listener = _LISTENER.get()
    if listener is None:
        return original(executor, func, *args)
    if executor is not None:
        recorder = _RecordingExecutor(executor)
        awaited = original(recorder, func, *args)
        call = recorder.call
    else:
        # The loop keeps its default executor to itself, so this call has to report on its own.
        call = Future()
        awaited = original(None, _run_as, call, func, *args)
        awaited.add_done_callback(lambda _: call.cancel())
    listener.call_submitted(call, awaited)
    return awaited


def _run_as(call: Future[Any], func: Callable[..., Any], *args: Any) -> Any:
    if not call.set_running_or_notify_cancel():
        raise CancelledError
    try:
        return func(*args)
    finally:
        call.set_result(None)


class _RecordingExecutor(Executor):
    """Passes one call on to an executor, and keeps that executor's own future."""

    call: Future[Any]

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self.call = self._executor.submit(fn, *args, **kwargs)
        return self.call


async def _start_process(original: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
    # The loop makes a Popen too. Polling that would take its exit status away from the loop.
    with popen_unheard():
        transport, protocol = await original(*args, **kwargs)
    if listener := _LISTENER.get():
        listener.process_started(transport)
    return transport, protocol
