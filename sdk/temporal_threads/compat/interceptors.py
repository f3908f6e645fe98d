"""Standing before every interceptor of a workflow, which no place in a worker's list gives.

temporalio puts a client's interceptors ahead of those that a plugin can configure.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from temporalio.worker import HandleSignalInput


def screen_signals(loop: Any, admit: Callable[[HandleSignalInput], Awaitable[bool]]) -> None:
    """Have a signal reach the interceptors only if ``admit`` says so. Call this in ``init``."""
    first = loop._inbound
    handle = first.handle_signal

    async def handle_signal(input: HandleSignalInput) -> None:
        if await admit(input):
            await handle(input)

    first.handle_signal = handle_signal
