"""Giving back the items that wait behind a slow one in a batch, while that one still runs.

A batch starts no item after its slice. So the workflow can have the rest at once, and need not
wait for the batch's result to say so.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

from temporalio import activity
from temporalio.client import Client
from temporalio.service import RPCError

from temporal_threads.fanout.names import GIVE_BACK_SIGNAL
from temporal_threads.proto.fanout_pb2 import BatchRequest, ItemsGivenBack

# A batch of quick items ends within this long of its slice, and so sends no signal.
_GRACE_SECONDS = 0.25


class _Offer(NamedTuple):
    """What a batch's runner tells the plugin, perhaps from another thread."""

    item_count: int
    slice_seconds: float
    stop: Callable[[], int]


_TAKE_OFFER: ContextVar[Callable[[_Offer], object] | None] = ContextVar("take_offer", default=None)


def offer_rest(request: BatchRequest, item_count: int, stop: Callable[[], int]) -> None:
    """Let the plugin call ``stop``, after which only as many items as it returns may ever begin."""
    if request.version and item_count > 1 and (take_offer := _TAKE_OFFER.get()):
        take_offer(_Offer(item_count, request.slice_seconds, stop))


@contextmanager
def giving_back(executor: Executor | None, client: Callable[[], Client]) -> Iterator[None]:
    """Give back the rest of the batch that runs in this block, if it outlasts its slice."""
    if not isinstance(executor, ThreadPoolExecutor | None):
        # The plugin cannot reach a batch in another process.
        yield
        return
    offers: asyncio.Queue[_Offer] = asyncio.Queue()
    task = asyncio.create_task(_give_back_when_overdue(offers, client))
    loop = task.get_loop()
    token = _TAKE_OFFER.set(lambda offer: loop.call_soon_threadsafe(offers.put_nowait, offer))
    try:
        yield
    finally:
        task.cancel()
        _TAKE_OFFER.reset(token)


async def _give_back_when_overdue(
    offers: asyncio.Queue[_Offer], client: Callable[[], Client]
) -> None:
    offer = await offers.get()
    await asyncio.sleep(offer.slice_seconds + _GRACE_SECONDS)
    if (kept := offer.stop()) >= offer.item_count:
        return
    info = activity.info()
    assert info.workflow_id is not None
    handle = client().get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)
    signal = GIVE_BACK_SIGNAL.of(ItemsGivenBack(activity_id=info.activity_id, kept=kept))
    # Without the signal, the items go back with the batch's result.
    with suppress(RPCError):
        await handle.signal(signal.name, args=signal.args)
