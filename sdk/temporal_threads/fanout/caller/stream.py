"""The block of a ``parallel_stream``, and the iterator that it gives."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Generic, NoReturn, Self, TypeVar, cast

from temporalio import workflow
from temporalio.exceptions import FailureError

from temporal_threads.errors import ThreadsError
from temporal_threads.fanout.caller.call import FanOutCall
from temporal_threads.fanout.caller.job import PreparedJob
from temporal_threads.fanout.report import Report
from temporal_threads.runtime.driver import WaitForWork, WaitReason, checkpoint
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import RETRY, Notifier, WaitQueue, park
from temporal_threads.threads.block import Block
from temporal_threads.threads.spawn import go
from temporal_threads.threads.tree import ThreadNode, refuse_wait_for_paused

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class ItemResult(Generic[T_co]):
    """The result of one item, as a ``ResultStream`` gives it."""

    index: int
    """The item's position in the input, counted from 0."""
    value: T_co
    """What the function returned for the item."""


class ResultStream(Generic[T_co]):
    """An async iterator that gives an ``ItemResult`` for each item that succeeds, as the items end.

    ``parallel_stream`` makes it. Several threads may read one stream, and each result goes to one
    of them. A read that is cancelled or times out loses nothing. If the fan-out fails, the results
    that have arrived come first, and then every reader gets the error.

    The ``parallel_stream`` block does not wait for the threads that you spawn in it, so wait for
    the readers before you leave it. A reader that outlasts the block, and so would miss results,
    gets ``ThreadsError``.
    """

    def __init__(self, pump: _Pump) -> None:
        self._pump = pump

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ItemResult[T_co]:
        return await self._pump.take()

    @property
    def report(self) -> Report:
        """The fan-out's ``Report``. It raises ``RuntimeError`` until the iteration has ended."""
        if self._pump.report is None:
            raise RuntimeError("a stream has a report only once it has been read to its end")
        return self._pump.report


class StreamBlock:
    """The context manager that ``parallel_stream`` gives."""

    def __init__(self, run: Run, prepared: PreparedJob) -> None:
        self._run = run
        self._prepared = prepared
        self._block: Block | None = None

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "a stream needs a block, which ends its fan-out: use async with parallel_stream(...) "
            "as results, and then async for result in results"
        )

    __await__ = __aiter__

    async def __aenter__(self) -> ResultStream[Any]:
        if self._block is not None:
            raise RuntimeError("a parallel_stream() can be entered only once: call it again")
        checkpoint(self._run)
        # The block owns only the pump. The threads that the user starts belong to the user's scope.
        self._block = Block("start a fan-out")
        self._block.enter()
        try:
            self._pump = _Pump(self._run, self._prepared)
        finally:
            self._block.step_out()
        return ResultStream(self._pump)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._block is not None
        if self._run.alive():
            self._pump.close()
        await self._block.exit(error)


class _Pump:
    """A background thread that runs the fan-out, and the results that it holds for the consumers.

    It holds those of one delivery. The next one is acknowledged only when they have all been
    taken, which is what holds the fan-out back.
    """

    def __init__(self, run: Run, prepared: PreparedJob) -> None:
        self._run = run
        self._name = prepared.job.work.activity
        self._results: deque[ItemResult[Any]] = deque()
        self._consumers: Notifier = WaitQueue()
        self._emptied: Notifier = WaitQueue()
        self._cut_short = self._end_was_seen = False
        thread = go(self._run_fan_out, prepared, name="parallel_stream")
        self._thread = cast("ThreadNode[Report | FailureError]", thread)
        self._thread.when_ended(self._wake_consumers)
        self.report: Report | None = None
        """The fan-out's report, once a consumer has come to the end."""

    async def _run_fan_out(self, prepared: PreparedJob) -> Report | FailureError:
        try:
            return await FanOutCall(self._run, prepared, self).run()
        except FailureError as error:
            # The error is for the consumers. If this thread failed, it would cancel the block.
            return error

    async def put(self, results: dict[int, Any]) -> None:
        """Hold ``results``, once the earlier ones have been taken."""
        while self._results:
            await park(self._run, [(self._emptied, None)])
        self._results.extend(ItemResult(index, value) for index, value in results.items())
        self._wake_consumers()

    async def take(self) -> ItemResult[Any]:
        """Give the next result, or raise what ends the iteration."""
        with WaitForWork(self._run):
            checkpoint(self._run)
            while not (self._results or self._thread.done() or self._cut_short):
                refuse_wait_for_paused([self._thread])
                await park(self._run, [(self._consumers, None)], reason=_wait_reason)
                checkpoint(self._run)
        if self._cut_short:
            raise ThreadsError(
                f"the parallel_stream() block of {self._name}() was left before all its results "
                "had been taken: wait for the threads that read it inside that block",
                non_retryable=True,
            )
        if self._results:
            if len(self._results) == 1:
                self._emptied.wake_all(None)
            return self._results.popleft()
        self._end_was_seen = True
        outcome = self._thread.outcome()
        if not isinstance(outcome, Report):
            raise outcome
        self.report = outcome
        raise StopAsyncIteration

    def close(self) -> None:
        """Give no more results, as the block is being left."""
        self._cut_short = bool(self._results) or not self._thread.done()
        self._wake_consumers()
        unseen = self._thread.done() and self._thread.error is None and not self._end_was_seen
        if unseen and isinstance(error := self._thread.result, FailureError):
            workflow.logger.warning(
                "The fan-out of %s() failed, but its stream was left first",
                self._name,
                exc_info=error,
            )

    def _wake_consumers(self) -> None:
        # After RETRY, a cancel that comes before the consumer resumes is raised at once. So that
        # consumer takes no result, which whoever cancelled it would never look at.
        self._consumers.wake_all(RETRY)


def _wait_reason() -> WaitReason:
    return WaitReason("fan_out", "a result of a fan-out")
