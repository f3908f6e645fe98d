"""Counting the items that have ended, and passing on their results and failures."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from temporalio import workflow

from temporal_threads.errors import ItemFailedError
from temporal_threads.fanout import values
from temporal_threads.fanout.report import LISTED_FAILURES
from temporal_threads.fanout.shortening import shorten_failure
from temporal_threads.fanout.workflow.bounds import RunBounds
from temporal_threads.fanout.workflow.dead_letters import DeadLetters
from temporal_threads.fanout.workflow.outbox import ResultOutbox
from temporal_threads.fanout.workflow.subtotals import Subtotals
from temporal_threads.proto.fanout_pb2 import FanOutState


class Tally:
    """The owner of the state's ``succeeded``, ``failed`` and ``listed``.

    Results go to the outbox or to the subtotals. A failed item goes to the dead letters, and its
    failure goes to the outbox if the report may list it.
    """

    def __init__(
        self,
        state: FanOutState,
        outbox: ResultOutbox,
        subtotals: Subtotals,
        dead_letters: DeadLetters,
        bounds: RunBounds,
    ) -> None:
        self._state = state
        self._job = state.job
        self._outbox = outbox
        self._subtotals = subtotals
        self._dead_letters = dead_letters
        self._bounds = bounds
        self._max_failure_bytes = bounds.sizes.batch // 8
        self._converter = workflow.payload_converter()
        self._too_many: ItemFailedError | None = None
        self._sends_every_failure = False

    def add_successes(self, count: int, indexes: Iterable[int], results: list[bytes]) -> None:
        """Count items that have succeeded. ``indexes`` are those of the uncombined ``results``."""
        self._state.succeeded += count
        if self._job.combines:
            self._subtotals.add(results)
        elif self._job.keep_results:
            self._outbox.add(indexes, results)

    def add_failure(self, index: int, item: bytes | None, error: BaseException | bytes) -> None:
        """Count an item that has failed for good. Call ``raise_if_too_many`` afterwards.

        ``error`` may be a serialized failure. ``item`` is None if ``on_failed`` has had it already.
        """
        state, job = self._state, self._job
        state.failed += 1
        if job.HasField("tolerated_failures") and state.failed > job.tolerated_failures:
            self._too_many = self._too_many or self._one_too_many(index, error)
        if item is not None and job.HasField("on_failed"):
            if not isinstance(error, bytes):
                # A batch shortens its own failures. This one has come from the server.
                error = shorten_failure(self._serialized(error), self._bounds.failure_bytes(1))
            self._dead_letters.add(index, item, error)
        # The report lists only the failures with the lowest indexes, so no others are sent.
        position = bisect.bisect(state.listed, index)
        if position < LISTED_FAILURES or self._sends_every_failure:
            state.listed.insert(position, index)
            del state.listed[LISTED_FAILURES:]
            failure = self._serialized(error)
            if position >= LISTED_FAILURES and not job.HasField("tolerated_failures"):
                # The leader only counts it: it cannot be listed, or end the fan-out.
                failure = shorten_failure(failure, 0)
            self._outbox.add([index], [failure], failed=True)

    def raise_if_too_many(self) -> None:
        """Raise ``ItemFailedError`` if more items have failed than the job tolerates."""
        if self._too_many is not None:
            raise self._too_many

    def leave_counting_to_next_leader(self) -> None:
        """Have the outbox hold every failure that the state does not count, and no other."""
        self._sends_every_failure = True
        for index in self._outbox.failed_indexes:
            self._state.failed -= 1
            if index in self._state.listed:
                self._state.listed.remove(index)

    def _one_too_many(self, index: int, error: BaseException | bytes) -> ItemFailedError:
        job, failed = self._job, self._state.failed
        if isinstance(error, bytes):
            error = values.deserialize_failure(self._converter, error)
        name = job.threads.name or job.work.activity
        message = f"{name}() failed for item {index}: {str(error)[:300]}"
        if job.tolerated_failures:
            message += f" (that makes {failed}, and {job.tolerated_failures} may fail)"
        too_many = ItemFailedError(message, index=index, failed=failed)
        too_many.__cause__ = error
        return too_many

    def _serialized(self, error: BaseException | bytes) -> bytes:
        if isinstance(error, bytes):
            return error
        return values.serialize_failure(self._converter, error, self._max_failure_bytes)
