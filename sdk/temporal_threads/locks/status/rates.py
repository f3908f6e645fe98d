"""Reading a rate limit's bucket, also when no worker serves it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from temporalio.api.history.v1 import HistoryEvent

from temporal_threads.locks import protocol
from temporal_threads.locks.status.results import RateStatus
from temporal_threads.locks.table.bucket import TokenBucket
from temporal_threads.proto.locks_pb2 import Bucket, Notice, State, TakeAnswers


def rate_status(state: State, now: int) -> RateStatus | None:
    """Give the terms and the tokens at ``now``, or None if no caller has stated any terms."""
    bucket = TokenBucket(state.bucket, len(state.bucket.receipts))
    bucket.advance(now)
    if (terms := bucket.terms) is None:
        return None
    return RateStatus(
        rate=terms.rate, per=terms.per_seconds, burst=terms.burst, available=bucket.available()
    )


def recorded_bucket(events: Sequence[HistoryEvent]) -> Bucket:
    """Give the bucket as a run last showed it in its history."""
    return next((each for each in _buckets_in(events) if each.HasField("terms")), Bucket())


def _buckets_in(events: Sequence[HistoryEvent]) -> Iterator[Bucket]:
    """Give the buckets in a run's answers and in its first state, the latest first."""
    for event in reversed(events):
        sent = event.signal_external_workflow_execution_initiated_event_attributes
        if sent.signal_name == protocol.ACQUIRE_LOCK_SIGNAL_NAME:
            yield protocol.decode(sent.input.payloads[-1], Notice).bucket
        update = event.workflow_execution_update_completed_event_attributes
        for result in update.outcome.success.payloads:
            yield protocol.decode(result, TakeAnswers).bucket
    started = events[0].workflow_execution_started_event_attributes
    yield protocol.read_start(started.input.payloads)[0].state.bucket
