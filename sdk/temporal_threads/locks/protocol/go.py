"""The adapter for the Go protocol: the short form of the lock protocol that Go programs use.

In that protocol a request is only a workflow ID, and a grant is only the name of the signal that
releases it. The lease's timeout is an argument of the lock workflow. We meet the protocol in two
roles: a *Go caller* asks one of our locks, and a *Go host* is a Go worker that runs a lock which
one of our callers or pools has asked.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from temporalio.common import RawValue

from temporal_threads.locks.protocol.names import DEFAULT_GRACE_SECONDS
from temporal_threads.locks.protocol.payloads import (
    MAX_DURATION_MS,
    decode_name,
    encode,
    json_value,
)
from temporal_threads.proto.locks_pb2 import Request, Ticket
from temporal_threads.runtime.signals import Envelope

DEFAULT_GO_TIMEOUT_MS = 3_600_000
"""How long a Go caller's lease lasts in a lock workflow that no Go caller started."""

_RELEASE_ARGUMENT = "releaseLock"
_RELEASE_NAME = re.compile(r"unlock-event-([0-9]{1,19})")
_NANOSECONDS_PER_MS = 1_000_000


@dataclass(frozen=True)
class GoCallerRelease:
    """A Go caller's release of the lease that has ``token``."""

    token: int


@dataclass(frozen=True)
class GoHostGrant:
    """A grant from a Go host. It says neither which lock sent it nor which request it answers."""

    release_name: str


@dataclass(frozen=True)
class GoHostRelease:
    """Our answer to a ``GoHostGrant``, which gives the lock straight back."""

    release_name: str

    def envelope(self) -> Envelope:
        return Envelope(self.release_name, [encode(_RELEASE_ARGUMENT)])


def is_go_caller(ticket: Ticket) -> bool:
    """Say whether a Go caller made this request.

    Such a request has no ID. Its caller understands no notice but a grant, and must get that only
    once, because it would take a second copy for the answer to its next request.
    """
    return not ticket.request.id


def caller_key(place: int) -> tuple[str, str]:
    """Give a Go caller's key in the table. With no request ID, its place has to identify it."""
    return "", str(place)


def caller_ticket(workflow_id: str, timeout_ms: int) -> Ticket:
    """Give a Go caller's request the terms that it has no way to state."""
    request = Request(timeout_ms=timeout_ms, grace_ms=DEFAULT_GRACE_SECONDS * 1000)
    return Ticket(workflow_id=workflow_id, request=request)


def release_name(token: int) -> str:
    """Give the name of the signal with which a Go caller releases the lease that has ``token``."""
    return f"unlock-event-{token}"


def released_token(signal: str) -> int | None:
    """Give the token in a name that ``release_name`` made, or None for any other name."""
    match = _RELEASE_NAME.fullmatch(signal)
    return int(match[1]) if match else None


def read_release_name(argument: object) -> str:
    """Read the first argument of a grant. Raises ``ValueError`` if it is malformed."""
    return decode_name(argument, "its argument is not a signal's name")


def read_timeout_ms(argument: object) -> int:
    """Read the lock workflow's timeout argument, which is a Go duration in nanoseconds."""
    nanoseconds = json_value(argument)
    if not isinstance(nanoseconds, int) or nanoseconds <= 0:
        return DEFAULT_GO_TIMEOUT_MS
    rounded_up = -(-nanoseconds // _NANOSECONDS_PER_MS)
    return min(rounded_up, MAX_DURATION_MS)


def timeout_argument(timeout_ms: int) -> RawValue:
    """Make the argument that ``read_timeout_ms`` reads."""
    return encode(timeout_ms * _NANOSECONDS_PER_MS)
