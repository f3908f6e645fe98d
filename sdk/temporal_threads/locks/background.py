"""An event loop on a thread of its own, for serving locks and keeping leases alive.

On the user's loop, both jobs would stall whenever a script called something that blocks, such as
``subprocess.run``. ``asyncio.run`` would also cancel them before they could shut down in order.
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
    """Start ``work`` on the background loop, and return a future on the caller's loop.

    Coroutines start in the order of these calls, and see none of the caller's context variables.
    Cancelling the future does not cancel ``work``.
    """
    with _starting:
        loop = _loop()
    started = Context().run(asyncio.run_coroutine_threadsafe, work, loop)
    return asyncio.shield(asyncio.wrap_future(started))
