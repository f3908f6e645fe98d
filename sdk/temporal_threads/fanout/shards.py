"""Running the same code in several threads, each on its share of the input, as Talend does."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar, TypeVarTuple

from temporal_threads.threads.block import scope
from temporal_threads.threads.child.placement import ChildWorkflow
from temporal_threads.threads.spawn import spawn_each
from temporal_threads.threads.waits import wait_all

T = TypeVar("T")
Args = TypeVarTuple("Args")


@dataclass(frozen=True)
class Shard:
    """One thread's share of the input of ``run_sharded``. It can be passed to activities."""

    num_thread: int
    """Which shard this is, counted from 1."""
    nb_threads: int
    """How many shards there are."""

    def __post_init__(self) -> None:
        if not 1 <= self.num_thread <= self.nb_threads:
            raise ValueError(
                f"num_thread counts from 1 to nb_threads, so there is no shard "
                f"{self.num_thread}/{self.nb_threads}"
            )

    def owns(self, line_number: int) -> bool:
        """Whether this shard owns that line, counted from 1. Every line has exactly one owner.

        The rule is ``line_number % nb_threads == num_thread - 1``, so of several shards it is the
        second that owns the first line.
        """
        return line_number % self.nb_threads == self.num_thread - 1

    def take(self, items: Iterable[T]) -> list[T]:
        """Give the items that this shard owns, in order. The first of ``items`` is line 1."""
        return list(islice(items, (self.num_thread - 2) % self.nb_threads, None, self.nb_threads))


async def run_sharded(
    job: Callable[[Shard, *Args], Awaitable[T]],
    *args: *Args,
    nb_threads: int,
    placement: ChildWorkflow | None = None,
) -> list[T]:
    """Run ``job(shard, *args)`` in ``nb_threads`` threads, and return the results in shard order.

    Args:
        job: An async function of workflow code, whose first parameter is its ``Shard``.
        *args: Passed to every thread, after the shard.
        nb_threads: How many threads to run.
        placement: Runs each thread as a child workflow, for which ``job`` must be a ``@thread``
            function. Default: the threads run in the calling workflow.

    Raises:
        ThreadFailedError: A thread failed. The others have been cancelled and waited for.
        ValueError: ``nb_threads`` is not a positive integer.
    """
    if not isinstance(nb_threads, int) or nb_threads < 1:
        raise ValueError(f"nb_threads must be a positive integer, not {nb_threads!r}")
    shards = [Shard(number, nb_threads) for number in range(1, nb_threads + 1)]
    async with scope():
        return await wait_all(*spawn_each(job, shards, *args, placement=placement))
