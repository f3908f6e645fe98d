"""Waiting for several threads."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from temporal_threads.runtime.driver import checkpoint
from temporal_threads.runtime.run import current_run
from temporal_threads.runtime.waiting import park, resolve, wait_deferring_cancel
from temporal_threads.threads.scope import failure_of
from temporal_threads.threads.thread import Thread, ThreadStatus
from temporal_threads.threads.tree import ThreadNode, here, refuse_deadlock, refuse_paused

T = TypeVar("T")


async def wait_all(*threads: Thread[T]) -> list[T]:
    """Wait for all the threads, and give their results in argument order.

    Raises ``ThreadFailedError`` as soon as one fails or is cancelled, with every failure so far,
    and leaves the others running.
    """
    nodes = _nodes("wait_all", threads)
    refuse_paused(nodes)
    await _until(nodes, _unsuccessful)
    if failed := _by_end(filter(_unsuccessful, nodes)):
        raise failure_of(failed)
    return [node.result for node in nodes]


async def wait_first(*threads: Thread[T]) -> T:
    """Give the result of the first thread to end, or raise its failure.

    The others are cancelled and waited for first, and their failures are dropped. Threads
    that have ended at the same workflow time when the wait resumes tie, and go by argument order.
    """
    nodes = _nodes("wait_first", threads, at_least_one=True)
    refuse_paused(nodes, all)
    await _until(nodes, lambda _: True)
    winner = _by_end(node for node in nodes if node.done())[0]
    await _see_out(nodes)
    return cast(T, winner.outcome())


async def wait_any(*threads: Thread[T]) -> T:
    """Give the result of the first thread to succeed; the losers fare as in ``wait_first``.

    If none does, raises ``ThreadFailedError`` with all the failures, in argument order.
    """
    nodes = _nodes("wait_any", threads, at_least_one=True)
    refuse_paused([node for node in nodes if not _unsuccessful(node)], all)
    await _until(nodes, _successful)
    winners = _by_end(filter(_successful, nodes))
    if not winners:
        raise failure_of(list(dict.fromkeys(nodes)))
    await _see_out(nodes)
    return cast(T, winners[0].result)


def all_settled(*futures: Thread[Any] | asyncio.Future[Any] | None) -> asyncio.Future[None]:
    """Go's ``NewFutureWithFutures``: a new future that resolves once every input has ended.

    Inputs are threads, tasks, futures, and activity or child handles; ``None`` is skipped. Their
    failures are not raised, so a failed thread still has to be waited for. The future is
    cancelled with the thread that made it, and never cancels an input.
    """
    for future in futures:
        if not (future is None or isinstance(future, ThreadNode) or asyncio.isfuture(future)):
            raise TypeError(
                f"all_settled takes threads, tasks, futures and handles, not {future!r}: "
                "start a coroutine with spawn(), or an activity with start_activity()"
            )
    nodes = [future for future in futures if isinstance(future, ThreadNode)]
    refuse_deadlock(nodes)
    refuse_paused(nodes)
    owner = here().thread
    settled: asyncio.Future[None] = owner.run.loop.create_future()
    left = {future: None for future in futures if future is not None and not future.done()}

    def ended(future: Any) -> None:
        del left[future]
        if not left:
            resolve(settled)

    for future in left:
        if isinstance(future, ThreadNode):
            future.on_end[lambda thread=future: ended(thread)] = None  # type: ignore[misc]
        else:
            cast("asyncio.Future[Any]", future).add_done_callback(ended)
    if left:
        cancel = settled.cancel
        owner.when_stopping(cancel)
        settled.add_done_callback(lambda _: owner.on_stop.pop(cancel))
    else:
        settled.set_result(None)
    return settled


def _nodes(
    call: str, threads: Sequence[object], *, at_least_one: bool = False
) -> list[ThreadNode[Any]]:
    for thread in threads:
        if type(thread) is not ThreadNode:
            fix = (
                "unpack it with *" if isinstance(thread, list | tuple) else "start it with spawn()"
            )
            raise TypeError(f"{call} takes threads, not a {type(thread).__name__}: {fix}")
    if at_least_one and not threads:
        raise ValueError(f"{call} needs at least one thread")
    nodes = cast("list[ThreadNode[Any]]", list(threads))
    refuse_deadlock(nodes)
    checkpoint(current_run())
    return nodes


def _successful(node: ThreadNode[Any]) -> bool:
    return node.status is ThreadStatus.COMPLETED


def _unsuccessful(node: ThreadNode[Any]) -> bool:
    return node.error is not None


def _by_end(nodes: Iterable[ThreadNode[Any]]) -> list[ThreadNode[Any]]:
    return sorted(dict.fromkeys(nodes), key=lambda node: node.ended_at)


async def _until(
    nodes: Sequence[ThreadNode[Any]], decisive: Callable[[ThreadNode[Any]], bool]
) -> None:
    """Wait until a decisive thread has ended, or all have."""
    running = {node: None for node in nodes if not node.done()}
    if not running or any(node not in running and decisive(node) for node in nodes):
        return

    def ended(future: asyncio.Future[None], node: ThreadNode[Any]) -> None:
        del running[node]
        if not running or decisive(node):
            future.set_result(None)

    await park(nodes[0].run, [(node.queue(), ended) for node in running])


async def _see_out(nodes: Sequence[ThreadNode[Any]]) -> None:
    """Cancel the losers and wait for them. The winner's value is in hand, so no cancel stops it."""
    for node in nodes:
        # Cleared first, so that a go thread's failure while it loses fails nobody.
        node.critical = node.critical and node.done()
        node.cancel()
    run = nodes[0].run
    await wait_deferring_cancel(run, run.spawn_system_task(_until(nodes, lambda _: False)))
    for node in nodes:
        node.mark_waited_for()
