"""An event loop on a thread of its own, for serving locks and keeping leases alive.

On the user's loop, both would stop whenever a script called something that blocks, such as
``subprocess.run``, and ``asyncio.run`` would cancel them before they could shut down.
"""

import asyncio
import threading
from collections.abc import Coroutine
from contextvars import Context
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_starting = threading.Lock()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="temporal-threads-locks", daemon=True).start()
    return loop


def in_background(work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Start ``work`` there, after all that was started before. Cancelling the result leaves it."""
    with _starting:
        loop = _loop()
    started = Context().run(asyncio.run_coroutine_threadsafe, work, loop)
    return asyncio.shield(asyncio.wrap_future(started))
