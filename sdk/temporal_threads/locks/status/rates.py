"""A rate limit's state, in the form that users get."""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from temporal_threads.locks.protocol import Address
from temporal_threads.locks.protocol.rates import count_of
from temporal_threads.locks.protocol.terms import priority_of
from temporal_threads.locks.table.bucket import TokenBucket
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.ranking import level_of
from temporal_threads.proto.locks_pb2 import Rate, State
from temporal_threads.runtime.tuning import Tuning


@dataclass(frozen=True)
class RateWaiter:
    """A caller that waits for tokens."""

    count: int
    priority: int
    since: datetime
    workflow_id: str | None
    process: str | None
    """A description of the script or the activity's worker, if the caller is not a workflow."""


@dataclass(frozen=True)
class RateLimitStatus:
    """A rate limit at one moment. The terms are those in force, which may not be the caller's."""

    namespace: str
    name: str
    rate: float
    per: timedelta
    burst: int
    available: int
    """The tokens in the bucket. If anyone waits, they are being saved for the first waiter."""
    waiters: tuple[RateWaiter, ...]
    """These are in the order in which they would be served."""


def rate_status(
    address: Address, state: State, tuning: Tuning, default_terms: Rate | None = None
) -> RateLimitStatus | None:
    """Give the status now, by this machine's clock, of the rate limit that has ``state``.

    If no caller has stated its terms, it is given with ``default_terms``, or else as None.
    """
    bucket = TokenBucket(state.bucket, len(state.bucket.receipts))
    bucket.advance(time.time_ns() // 1_000_000)
    if bucket.terms is None:
        if not (terms := state.waiters[0].request.rate if state.waiters else default_terms):
            return None
        bucket.adopt(terms)
    assert bucket.terms is not None
    ageing_ms = TableConfig.of(tuning).ageing_ms
    ranked = sorted(state.waiters, key=lambda t: (level_of(t, bucket.now, ageing_ms), t.place))
    waiters = (
        RateWaiter(
            count=count_of(ticket.request),
            priority=priority_of(ticket.request),
            since=datetime.fromtimestamp(ticket.asked_ms / 1000, UTC),
            workflow_id=ticket.workflow_id or None,
            process=ticket.request.holder or None,
        )
        for ticket in ranked
    )
    return RateLimitStatus(
        namespace=address.namespace,
        name=address.resource,
        rate=bucket.terms.rate,
        per=timedelta(seconds=bucket.terms.per_seconds),
        burst=bucket.terms.burst,
        available=bucket.available(),
        waiters=tuple(waiters),
    )
