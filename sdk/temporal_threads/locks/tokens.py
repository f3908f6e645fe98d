"""What a rate limit gives its callers, in workflows and in processes: tokens, or an error."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from temporal_threads.errors import LimitError, LockError, LockTimeoutError
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.protocol.rates import as_arguments, count_of
from temporal_threads.proto.locks_pb2 import Notice, Request
from temporal_threads.runtime.tuning import Tuning

_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Tokens:
    """Tokens that a ``RateLimit`` has granted. They are for use at once, and are not given back."""

    count: int
    """How many tokens were granted."""
    granted_at: datetime
    """When they count as granted, on the rate limit's own clock. The caller goes on no sooner."""
    _held_back_ms: int = field(default=0, repr=False, compare=False)


def tokens_in(grant: Notice, request: Request) -> Tokens:
    return Tokens(count_of(request), _EPOCH + timedelta(milliseconds=grant.at_ms), grant.wait_ms)


def seconds_held_back(tokens: Tokens) -> float:
    """Give how long a process waited for want of tokens, without the time that its calls took."""
    return tokens._held_back_ms / 1000


def take_timed_out(address: Address) -> LockTimeoutError:
    return LockTimeoutError(
        f"the rate limit {address.resource!r} did not grant the tokens in time: they are used up, "
        "or no worker serves the lock task queue",
        resource=address.resource,
    )


def queue_is_full(address: Address, reason: str) -> LimitError:
    return LimitError(
        f"the queue for the rate limit {address.resource!r} is full, as {reason}: ask again "
        "later, or take tokens in bulk",
        limit="lock_waiters",
    )


def cannot_take(address: Address, reason: str) -> LockError:
    return LockError(
        f"cannot take tokens from {address.resource!r}: {reason}",
        resource=address.resource,
        non_retryable=True,
    )


def terms_conflict(address: Address, request: Request, reason: str, tuning: Tuning) -> LockError:
    return cannot_take(
        address,
        f"this caller has {as_arguments(request.rate)}, and {reason}. Give every caller the same "
        f"terms. They can change once the limit has been full for {tuning.lock_idle_seconds:g} s. "
        f"To change them sooner, stop the old callers and terminate the workflow "
        f"{address.lock_id!r}, whose successor starts empty",
    )
