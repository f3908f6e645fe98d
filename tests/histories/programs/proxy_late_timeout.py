"""A proxy that hears late of its process's silence waits for that process to report."""

import asyncio
import ctypes

from temporal_threads import LockLostError, Mutex, thread


@thread
async def unused() -> None:
    """A worker hosts locks only if it has a workflow."""


async def play(stage):
    try:
        async with Mutex("ns", client=stage.client).lock("r", None, grace=0, patience=1):
            await asyncio.sleep(0.6)
            # This keeps the GIL, and so stops the heartbeats and the proxy's worker together.
            ctypes.PyDLL(None).sleep(13)
            try:
                await asyncio.Future()
            finally:
                await asyncio.sleep(12)
    except LockLostError:
        await stage.queued("mutex:ns:r", 0, 0)
    else:
        raise AssertionError("the lease was not lost")
