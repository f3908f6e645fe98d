"""Continue-as-new for a thread that runs in its parent's workflow: its function starts again."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from temporalio import workflow

from temporal_threads import compat
from temporal_threads.runtime.continuation import made_request
from temporal_threads.runtime.driver import checkpoint
from temporal_threads.runtime.place import set_place
from temporal_threads.runtime.workload import THREAD_COST, Workload
from temporal_threads.threads.cells import carried_copies
from temporal_threads.threads.failures import find_bug, ungroup
from temporal_threads.threads.steering import LatestStart
from temporal_threads.threads.tree import AnyThread

T = TypeVar("T")


async def run_with_restarts(
    thread: AnyThread, fn: Callable[..., Awaitable[T]], args: Sequence[object]
) -> T:
    """Run the ``@thread`` function ``fn`` as the body of ``thread``, as often as it continues."""
    thread.restartable = fn
    if thread.retries and (start := thread.steering.latest_start):
        args, thread.cells = start.args, carried_copies(start.cells)
    while True:
        try:
            return await fn(*args)
        except (workflow.ContinueAsNewError, BaseExceptionGroup) as raised:
            if not thread.run.alive() or find_bug(raised, thread.tree.failure_types):
                raise
            exception = ungroup(raised, thread.info)
            if not isinstance(exception, workflow.ContinueAsNewError):
                raise
        args = await _end_round(thread, exception)
        # While this frame has the exception, the thread seems to be still continuing as new.
        del exception


async def _end_round(thread: AnyThread, exception: workflow.ContinueAsNewError) -> Sequence[object]:
    """End all that a run would end with, and give the next arguments."""
    outcome = await thread.scope.close(exception)
    thread.scope = thread.scope.successor()
    set_place(thread.scope)
    if outcome is not None and outcome is not exception:
        raise outcome
    checkpoint(thread.run)
    request = compat.continue_as_new_request(made_request(exception))
    if request.backoff_start_interval:
        await workflow.sleep(request.backoff_start_interval)
    thread.cells = carried_copies(thread.cells)
    thread.steering.latest_start = LatestStart(request.args, carried_copies(thread.cells))
    # A function that continues without ever waiting must not keep the others from running.
    thread.run.part(Workload).add(THREAD_COST)
    await asyncio.sleep(0)
    return request.args
