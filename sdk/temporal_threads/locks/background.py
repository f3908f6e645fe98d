"""An event loop on a thread of its own, for serving locks and keeping leases alive.

On the user's loop, both jobs would stall whenever a script called something that blocks, such as
``subprocess.run``. ``asyncio.run`` would also cancel them before they could shut down in order.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
import os
import threading
from _queue import SimpleQueue
from collections.abc import Coroutine
from contextvars import Context
from functools import cache, partial
from typing import Any, TypeVar

from temporal_threads.compat import os_threads

logger = logging.getLogger(__name__)

T = TypeVar("T")

_THREAD_NAME = "temporal-threads-locks"
_starting = threading.Lock()
_process_id: int | None = None
"""The process that first asked for the loop."""


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Start the thread, and give its loop once that runs. Raises if it cannot run."""
    started: SimpleQueue[asyncio.AbstractEventLoop | Exception] = SimpleQueue()
    os_threads.start_thread(partial(_run_loop, started), _THREAD_NAME)
    if isinstance(outcome := started.get(), Exception):
        raise RuntimeError(
            f"cannot run the event loop that serves locks and guards leases: {outcome!r}"
        ) from outcome
    return outcome


def _run_loop(started: SimpleQueue[asyncio.AbstractEventLoop | Exception]) -> None:
    try:
        # The process's loop policy is not asked. It may give a loop that cannot run a worker, or
        # cannot run on this thread, and merely importing trio_asyncio installs such a one.
        loop = asyncio.SelectorEventLoop()
        loop.set_default_executor(os_threads.executor(_THREAD_NAME))
        loop.run_until_complete(asyncio.sleep(0))
    except Exception as error:
        started.put(error)
        return
    started.put(loop)
    while True:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            # asyncio stops its loop when a task raises one of these, but the others must go on.
            logger.exception("Work on the event loop that serves locks tried to end the process")


def _check_not_forked() -> None:
    """A forked child has its parent's loop but not its thread, and cannot safely start another.

    temporalio's native code keeps the parent's idle threads in a table for the whole process. In
    the child their memory is reused, so even a new ``Runtime`` may crash or hang there.
    """
    if _process_id not in (None, os.getpid()):
        raise RuntimeError(
            "cannot take or serve locks after a fork from a process that has done so, as "
            "temporalio may crash there: start this process with "
            'multiprocessing.get_context("spawn")'
        )


def start_in_background(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Start ``work`` on the background loop.

    Coroutines start in the order of these calls, and see none of the caller's context variables.
    """
    global _process_id
    try:
        _check_not_forked()
        _process_id = os.getpid()
        with _starting:
            loop = _loop()
    except BaseException:
        work.close()
        raise
    return Context().run(asyncio.run_coroutine_threadsafe, work, loop)


def in_background(work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Start ``work`` on the background loop, and return a future on the caller's loop.

    Cancelling the future does not cancel ``work``.
    """
    return asyncio.shield(asyncio.wrap_future(start_in_background(work)))
