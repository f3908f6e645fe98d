"""What the library reads from the insides of asyncio and of coroutines."""

import asyncio
import gc
import sys
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType


def swallowed_by_wait_for(cancel: BaseException) -> bool:
    """Whether Python 3.11's ``wait_for`` caught ``cancel`` and returned a result instead."""
    caught = cancel.__traceback__
    return (
        sys.version_info < (3, 12)
        and caught is not None
        and caught.tb_frame.f_code is asyncio.wait_for.__code__
        and caught.tb_frame.f_locals["fut"].done()
    )


def suspended_at(awaited: object) -> tuple[FrameType | None, object]:
    """Follow one link in a chain of awaits. Give its frame, if any, and what it awaits."""
    if type(awaited) is CoroutineType:
        return awaited.cr_frame, awaited.cr_await
    if type(awaited) is GeneratorType:
        return awaited.gi_frame, awaited.gi_yieldfrom
    if type(awaited) is AsyncGeneratorType:
        return awaited.ag_frame, awaited.ag_await
    # The objects from __await__() and __anext__() show their coroutine only to the collector.
    inner = gc.get_referents(awaited)
    return None, next((x for x in inner if type(x) in (CoroutineType, AsyncGeneratorType)), None)


def is_handling(coroutine: object, kind: type[BaseException]) -> bool:
    """Whether a suspended coroutine, or one that it awaits, is in the middle of such an exception.

    Only the garbage collector is shown the exception that a suspended ``finally`` will raise again.
    """
    while coroutine is not None:
        if any(isinstance(held, kind) for held in gc.get_referents(coroutine)):
            return True
        _, coroutine = suspended_at(coroutine)
    return False
