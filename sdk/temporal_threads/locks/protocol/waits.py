"""What callers and searches for deadlocks agree on: see docs/guides/deadlocks.md."""

from __future__ import annotations

import hashlib
import uuid
from typing import NamedTuple

from temporal_threads.proto.waits_pb2 import Deadlock
from temporal_threads.runtime.signals import Signal

WAITS_QUERY = "temporal-threads.waits"
REVIEW_QUERY = "temporal-threads.review-waits"
DEADLOCK = Signal("temporal-threads.deadlock", Deadlock, clear=True)

PROXY_ID_PREFIX = "lock-proxy:"
_FAMILY_DIGITS = 12
_RANDOM_DIGITS = 23


class LeaseKey(NamedTuple):
    """Names a lease. For a pool's lease, ``lock_id`` is the member's mutex."""

    lock_id: str
    token: int


class Suspect(NamedTuple):
    """A caller's reason to think that a deadlock may pass through a lock."""

    lock_id: str
    ticket: str
    """The ID of the caller's request or proxy, which waits for that lock or holds it."""
    holds: bool
    evidence: frozenset[object]
    """What blocks it, or is blocked by it. When this changes, it is a new suspect."""


def family_of(origin: str) -> str:
    """Give the start of the IDs of the proxies that come from ``origin``.

    A process takes no query, so a search finds its requests by listing such a family. The origin of
    an activity's proxies is the ID of its workflow's run, and each script has one of its own.
    """
    return PROXY_ID_PREFIX + hashlib.sha256(origin.encode()).hexdigest()[:_FAMILY_DIGITS]


UNDER_LOCK_RUN = family_of("lock run")
"""The family of every script that a ``lock run`` has started, at any depth."""


def new_proxy_id(family: str) -> str:
    return f"{family}-{uuid.uuid4().hex[:_RANDOM_DIGITS]}"


def family_of_proxy(workflow_id: str) -> str | None:
    """Give the family of a proxy, or None if the workflow is no proxy."""
    is_proxy = workflow_id.startswith(PROXY_ID_PREFIX)
    return workflow_id[: len(PROXY_ID_PREFIX) + _FAMILY_DIGITS] if is_proxy else None
