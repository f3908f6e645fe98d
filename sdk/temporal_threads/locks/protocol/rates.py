"""The terms of a rate limit, and of a request for its tokens."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import lru_cache

from temporal_threads.proto.locks_pb2 import Rate, Request, Ticket
from temporal_threads.runtime.durations import MAX_SECONDS

MAX_BURST = 1_000_000_000
MAX_TOKENS_PER_SECOND = 1_000_000
"""A token's time is rounded up to a nanosecond, which at this rate costs at most 0.1%."""
MAX_TAKES_PER_UPDATE = 200
RESERVE_AHEAD_MS = 1_000
"""How far ahead a process may be granted tokens. It waits out the rest by its own clock."""

_FIELDS_OF_A_TAKE = {
    "version",
    "id",
    "run_id",
    "only_if_free",
    "holder",
    "priority",
    "count",
    "rate",
}


def token_ns(terms: Rate) -> int:
    """Give the time in which the bucket gains one token, rounded up to a nanosecond."""
    return _token_ns(terms.rate, terms.per_seconds)


@lru_cache(maxsize=256)
def _token_ns(rate: float, per_seconds: float) -> int:
    # The decimal forms are used, so that 0.1 in a second is the same as 1 in 10 seconds.
    return math.ceil(Fraction(repr(per_seconds)) / Fraction(repr(rate)) * 1_000_000_000)


def agree(one: Rate, other: Rate) -> bool:
    """Say whether two terms mean the same, as 1 in a second and 60 in a minute do."""
    return (token_ns(one), one.burst) == (token_ns(other), other.burst)


def as_arguments(terms: Rate) -> str:
    return f"rate={terms.rate:.12g}, per={terms.per_seconds:.12g}, burst={terms.burst}"


def count_of(request: Request) -> int:
    return request.count or 1


def is_from_process(ticket: Ticket) -> bool:
    """Say whether a process made this request by an update, and so cannot be signalled."""
    return not ticket.request.run_id and ticket.request.HasField("rate")


def check_rate(terms: Rate) -> None:
    """Raise ``ValueError`` if no bucket could have these terms."""
    if not (0 < terms.rate < math.inf and 0 < terms.per_seconds <= MAX_SECONDS):
        raise ValueError(f"rate and per must be finite and more than zero: {as_arguments(terms)}")
    if terms.rate / terms.per_seconds > MAX_TOKENS_PER_SECOND:
        raise ValueError(
            f"a rate limit gives at most {MAX_TOKENS_PER_SECOND:,} tokens a second, so let a token "
            f"stand for more: {as_arguments(terms)}"
        )
    if not 1 <= terms.burst <= MAX_BURST:
        raise ValueError(f"burst must be from 1 to {MAX_BURST:,}, not {terms.burst}")
    if terms.burst * terms.per_seconds / terms.rate > MAX_SECONDS:
        raise ValueError(f"the burst would take over 100 years to refill: {as_arguments(terms)}")


def check_take(request: Request) -> None:
    """Raise ``ValueError`` if a request for tokens could never be granted."""
    check_rate(request.rate)
    if request.count > request.rate.burst:
        raise ValueError(
            f"{request.count:,} tokens are more than burst={request.rate.burst}, so they are never "
            "granted: take fewer at a time, or give the rate limit a larger burst"
        )
    if others := {field.name for field, _ in request.ListFields()} - _FIELDS_OF_A_TAKE:
        raise ValueError(f"a request for tokens has no {', '.join(sorted(others))}")
