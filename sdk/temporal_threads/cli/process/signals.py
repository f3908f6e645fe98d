"""Stopping a command's coroutine on SIGINT or SIGTERM."""

import asyncio
import os
import signal
from collections.abc import Coroutine
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_until_signal(job: Coroutine[Any, Any, None], *, patience: int = 1) -> int:
    """Run ``job``, and cancel it on each of the first ``patience`` signals to stop.

    One more signal ends the process at once, as nothing else stops a blocked activity thread.

    Returns:
        0 if the job returned, else the status that a shell gives a process ended by that signal.
    """
    received: list[int] = []

    async def supervise() -> int:
        task = asyncio.create_task(job)

        # This is a plain signal handler, because the loop's own would not run while it is blocked.
        def on_signal(number: int, frame: object) -> None:
            received.append(number)
            if len(received) > patience:
                os._exit(128 + number)
            task.get_loop().call_soon_threadsafe(task.cancel)

        previous = {each: signal.signal(each, on_signal) for each in _STOP_SIGNALS}
        try:
            await task
        except asyncio.CancelledError:
            if not received:
                raise
            return 128 + received[0]
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        return 0

    return asyncio.run(supervise())
