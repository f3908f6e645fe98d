"""Waiting for several threads."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar, cast

from temporal_threads.runtime.driver import WaitForWork, WaitReason, checkpoint, waiting_for
from temporal_threads.runtime.run import current_run
from temporal_threads.runtime.waiting import park, resolve, wait_deferring_cancel
from temporal_threads.threads.scope import collect_failures
from temporal_threads.threads.thread import Thread, ThreadStatus
from temporal_threads.threads.tree import (
    AnyThread,
    ThreadNode,
    current_scope,
    refuse_wait_for_ancestor,
    refuse_wait_for_paused,
)
from temporal_threads.threads.wording import listed, named

T = TypeVar("T")


async def wait_all(*threads: Thread[T]) -> list[T]:
    """Wait for all the threads, and return their results in argument order.

    Cancelling this wait does not cancel the threads.

    Raises:
        ThreadFailedError: A thread failed or was cancelled. This is raised at once, with every
            failure so far, and the other threads keep running.
        RuntimeError: The wait could never end, as for ``Thread.join``.
    """
    nodes = _checked("wait_all", threads)
    refuse_wait_for_paused(nodes)
    with _waiting_for_threads("all of: ", nodes):
        await _wait_for_ends(nodes, _unsuccessful)
    if failed := _in_order_of_end(filter(_unsuccessful, nodes)):
        raise collect_failures(failed)
    return [node.result for node in nodes]


async def wait_first(*threads: Thread[T]) -> T:
    """Wait for the first thread to end, and return its result.

    Before this returns or raises, it cancels the other threads and waits for them. Their results
    and failures are dropped, so use ``select`` to race receives from channels. If several threads
    have ended at the same workflow time when the wait resumes, the earliest argument wins.

    Raises:
        ThreadFailedError: The first thread to end failed or was cancelled.
        ValueError: No thread was given.
        RuntimeError: The wait could never end, as for ``Thread.join``.
    """
    nodes = _checked("wait_first", threads, at_least_one=True)
    refuse_wait_for_paused(nodes, all)
    with _waiting_for_threads("the first of: ", nodes):
        await _wait_for_ends(nodes, lambda _: True)
        winner = _in_order_of_end(node for node in nodes if node.done())[0]
        await _cancel_losers(nodes)
    return cast(T, winner.outcome())


async def wait_any(*threads: Thread[T]) -> T:
    """Wait for the first thread to succeed, and return its result.

    Before this returns, it cancels the other threads and waits for them. Their results and failures
    are dropped. If several threads have succeeded at the same workflow time when the wait resumes,
    the earliest argument wins.

    Raises:
        ThreadFailedError: No thread succeeded. It holds all the failures, in argument order.
        ValueError: No thread was given.
        RuntimeError: The wait could never end, as for ``Thread.join``.
    """
    nodes = _checked("wait_any", threads, at_least_one=True)
    refuse_wait_for_paused([node for node in nodes if not _unsuccessful(node)], all)
    with _waiting_for_threads("any of: ", nodes):
        await _wait_for_ends(nodes, _successful)
        winners = _in_order_of_end(filter(_successful, nodes))
        if not winners:
            raise collect_failures(list(dict.fromkeys(nodes)))
        await _cancel_losers(nodes)
    return cast(T, winners[0].result)


def all_settled(*futures: Thread[Any] | asyncio.Future[Any] | None) -> asyncio.Future[None]:
    """Return a new future that resolves to ``None`` once every input has ended.

    The future raises none of the inputs' failures. So a failed thread must still be awaited, or it
    fails its parent. The future never cancels an input, and is itself cancelled with the thread
    that made it. This is the counterpart of Go's ``NewFutureWithFutures``.

    Args:
        *futures: Threads, tasks, futures, and handles of activities or child workflows. ``None`` is
            skipped.

    Raises:
        TypeError: An input is something else, such as a coroutine.
        RuntimeError: The wait could never end, as for ``Thread.join``.
    """
    for future in futures:
        if not (future is None or isinstance(future, ThreadNode) or asyncio.isfuture(future)):
            raise TypeError(
                f"all_settled takes threads, tasks, futures and handles, not {future!r}: "
                "start a coroutine with spawn(), or an activity with start_activity()"
            )
    nodes = [future for future in futures if isinstance(future, ThreadNode)]
    refuse_wait_for_ancestor(nodes)
    refuse_wait_for_paused(nodes)
    owner = current_scope().thread
    settled: asyncio.Future[None] = owner.run.loop.create_future()
    left = {future: None for future in futures if future is not None and not future.done()}

    def ended(future: Any) -> None:
        del left[future]
        if not left:
            resolve(settled)

    for future in left:
        if isinstance(future, ThreadNode):
            future.when_ended(partial(ended, future))
        else:
            cast("asyncio.Future[Any]", future).add_done_callback(ended)
    if left:
        forget = owner.when_stopping(settled.cancel)
        settled.add_done_callback(lambda _: forget())
    else:
        settled.set_result(None)
    return settled


def _checked(
    call: str, threads: Sequence[object], *, at_least_one: bool = False
) -> list[AnyThread]:
    """Check the arguments of the wait called ``call``, and raise any pending cancel."""
    for thread in threads:
        if type(thread) is not ThreadNode:
            fix = (
                "unpack it with *" if isinstance(thread, list | tuple) else "start it with spawn()"
            )
            raise TypeError(f"{call} takes threads, not a {type(thread).__name__}: {fix}")
    if at_least_one and not threads:
        raise ValueError(f"{call} needs at least one thread")
    nodes = cast("list[AnyThread]", list(threads))
    refuse_wait_for_ancestor(nodes)
    run = current_run()
    with WaitForWork(run):
        checkpoint(run)
    return nodes


def _waiting_for_threads(how: str, nodes: Sequence[AnyThread]) -> AbstractContextManager[None]:
    def reason() -> WaitReason:
        left = [node for node in nodes if not node.done()]
        names = listed((named(node.info) for node in left), len(left))
        return WaitReason("threads", how + names if len(left) > 1 else names)

    return waiting_for(current_run(), reason)


def _successful(node: AnyThread) -> bool:
    return node.status is ThreadStatus.COMPLETED


def _unsuccessful(node: AnyThread) -> bool:
    return node.error is not None


def _in_order_of_end(nodes: Iterable[AnyThread]) -> list[AnyThread]:
    return sorted(dict.fromkeys(nodes), key=lambda node: node.ended_at)


async def _wait_for_ends(nodes: Sequence[AnyThread], decisive: Callable[[AnyThread], bool]) -> None:
    """Wait until a decisive thread has ended, or all have."""
    running = {node: None for node in nodes if not node.done()}
    if not running or any(node not in running and decisive(node) for node in nodes):
        return

    def ended(future: asyncio.Future[None], node: AnyThread) -> None:
        del running[node]
        if not running or decisive(node):
            future.set_result(None)

    with WaitForWork(nodes[0].run):
        await park(nodes[0].run, [(node.end_waiters(), ended) for node in running])


async def _cancel_losers(nodes: Sequence[AnyThread]) -> None:
    """Cancel the losers and wait for them. A cancel is deferred, so as not to lose the result."""
    for node in nodes:
        node.cancel_as_loser()
    run = nodes[0].run
    await wait_deferring_cancel(run, run.spawn_system_task(_wait_for_ends(nodes, lambda _: False)))
    for node in nodes:
        node.mark_waited_for()
