"""Making sure that a sync activity's tokens are still fresh when it gets its thread or process."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import update_wrapper
from typing import Any

from temporalio import activity, exceptions
from temporalio.worker import ExecuteActivityInput, WorkerConfig

from temporal_threads.compat import os_threads
from temporal_threads.fanout.token_life import START_SECONDS


@dataclass
class _FreshCall:
    """A function that first asks the worker for new tokens, if it is called after ``stale_at``.

    It keeps its thread or process meanwhile, so that the new ones cannot go stale in the same
    queue. The events are those that reach a process of the pool, if it has processes.
    """

    fn: Callable[..., Any]
    stale_at: float
    asked: threading.Event
    granted: threading.Event
    answered: threading.Event

    def __call__(self, *args: object) -> object:
        if time.monotonic() > self.stale_at:
            self.asked.set()
            self.answered.wait()
            if not self.granted.is_set():
                raise exceptions.CancelledError("the activity got no tokens")
        if activity.is_cancelled():
            raise exceptions.CancelledError("the activity was cancelled before it started")
        return self.fn(*args)


async def execute_while_fresh(
    input: ExecuteActivityInput,
    execute: Callable[[ExecuteActivityInput], Awaitable[object]],
    renew: Callable[[], Awaitable[None]],
    config: WorkerConfig,
) -> object:
    """Execute an activity that has just got its tokens, and call ``renew`` if it starts late."""
    if input.executor is None:
        return await execute(input)
    in_thread, manager = isinstance(input.executor, ThreadPoolExecutor), None
    if not in_thread:
        manager = config.get("shared_state_manager")
    new_event = manager.new_event if manager else threading.Event
    stale_at = time.monotonic() + START_SECONDS
    call = _FreshCall(input.fn, stale_at, new_event(), new_event(), new_event())
    if in_thread:
        update_wrapper(call, input.fn, updated=())
    answering = asyncio.create_task(_answer(call, renew))
    try:
        return await execute(replace(input, fn=call))
    except exceptions.CancelledError:
        if answering.done():
            answering.result()
        raise
    finally:
        answering.cancel()
        answering.add_done_callback(lambda done: done.cancelled() or done.exception())


async def _answer(call: _FreshCall, renew: Callable[[], Awaitable[None]]) -> None:
    loop, asked = asyncio.get_running_loop(), asyncio.Event()

    def relay() -> None:
        # The pool's manager or the event loop may be gone by the end of the wait.
        with suppress(EOFError, OSError, RuntimeError):
            call.asked.wait()
            loop.call_soon_threadsafe(asked.set)

    os_threads.start_thread(relay, "temporal-threads-tokens")
    try:
        await asked.wait()
        await renew()
        call.granted.set()
    finally:
        call.answered.set()
        # This ends the relay's thread.
        call.asked.set()
