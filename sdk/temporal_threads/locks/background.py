"""An event loop on a thread of its own, for serving locks and keeping leases alive.

On the user's loop, both jobs would stall whenever a script called something that blocks, such as
``subprocess.run``. ``asyncio.run`` would also cancel them before they could shut down in order.
"""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Coroutine
from contextvars import Context
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_starting = threading.Lock()
# These are kept from the garbage collector, which would run the clean-up of the parent's tasks.
_inherited_loops: list[asyncio.AbstractEventLoop] = []


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="temporal-threads-locks", daemon=True).start()
    return loop


def _forget_loop() -> None:
    """A forked child has the parent's loop but not its thread, so it has to start its own."""
    global _starting
    _starting = threading.Lock()
    if _loop.cache_info().currsize:
        _inherited_loops.append(_loop())
    _loop.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_loop)


def start_in_background(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Start ``work`` on the background loop.

    Coroutines start in the order of these calls, and see none of the caller's context variables.
    """
    with _starting:
        loop = _loop()
    return Context().run(asyncio.run_coroutine_threadsafe, work, loop)


def in_background(work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Start ``work`` on the background loop, and return a future on the caller's loop.

    Cancelling the future does not cancel ``work``.
    """
    return asyncio.shield(asyncio.wrap_future(start_in_background(work)))
