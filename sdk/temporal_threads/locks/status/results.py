"""What the ``status`` methods give: a lock at one moment, as plain values.

Times are in UTC and on the server's clock, except for ``LockStatus.read_at``.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from temporal_threads.locks.protocol.address import AddressKind
from temporal_threads.locks.status.cycles import Cycle

HolderState = Literal["held", "unclaimed", "ending"]
MemberState = Literal["free", "drained", "held", "held directly", "removed"]


@dataclass(frozen=True, kw_only=True)
class HolderStatus:
    """A caller that holds a lock, or one of a pool's members."""

    who: str
    """A workflow's ID, or the client identity of a script or an activity."""
    workflow_id: str
    resource: str
    token: int
    state: HolderState
    """A holder is "ending" when it has lost the lease and the lock is giving it time to stop.

    A lease is "unclaimed" if it was carried over continue-as-new, and the new run has not asked
    for it.
    """
    shared: bool
    count: int
    priority: int
    granted_at: datetime
    deadline: datetime | None
    """When the lease expires, or None if it has no ``unlock_timeout``."""
    grace_ends_at: datetime | None
    """Once the lock has ended the lease: when it moves on, unless work is ``still_running``."""
    still_running: tuple[str, ...]
    """The work that is reported to be running, for which the lock will wait."""


@dataclass(frozen=True, kw_only=True)
class WaiterStatus:
    """A request in a lock's queue. A whole ``acquire_all`` is one entry."""

    who: str
    workflow_id: str
    asked_at: datetime
    priority: int
    """The priority that it asked with."""
    level: int
    """The priority to which it has risen by waiting."""
    shared: bool
    count: int
    """How many permits of a semaphore, members of a pool or tokens it waits for."""
    wants: tuple[Mapping[str, str], ...]
    """The labels that each of those members must have. Empty unless the lock is a pool."""
    same: tuple[str, ...]
    """The names of the labels in which those members must agree."""
    why: str | None
    """Why a pool cannot grant this request yet. None for the other kinds of lock."""


@dataclass(frozen=True, kw_only=True)
class DrainStatus:
    """Who has drained a member, when and why."""

    by: str
    at: datetime
    reason: str


@dataclass(frozen=True, kw_only=True)
class MemberStatus:
    """A member of a pool."""

    name: str
    labels: Mapping[str, str]
    state: MemberState
    """A member is "held directly" if its holder did not get it from this pool, and "removed" if it
    has left the pool but is still held. It is "drained" only once it has no holder."""
    holder: HolderStatus | None
    """If several readers have locked its mutex directly, this is the earliest."""
    drain: DrainStatus | None


@dataclass(frozen=True, kw_only=True)
class RateStatus:
    """The terms that a rate limit keeps to, and its tokens."""

    rate: float
    per: float
    """In seconds."""
    burst: int
    available: int
    """The tokens in the bucket. If anyone waits, they are being saved for the first waiter."""


@dataclass(frozen=True, kw_only=True)
class LockStatus:
    """A lock of any kind. Two statuses are equal if nothing changed between them."""

    kind: AddressKind
    namespace: str
    name: str
    read_at: datetime = field(compare=False)
    """When the lock was read, on this machine's clock."""
    task_queue: str
    served: bool
    """Whether a worker serves ``task_queue``. If none does, nothing changes until one comes."""
    permits: int | None
    """A semaphore's size. One that is unused, and was never resized, has none."""
    resized: bool
    """Whether ``permits`` was set by ``resize``, and not by the callers."""
    holders: tuple[HolderStatus, ...]
    """In the order of their grants. A pool's are in the order of its members."""
    waiters: tuple[WaiterStatus, ...]
    """In the order in which they will be served. A pool passes over those that it cannot serve."""
    members: tuple[MemberStatus, ...]
    """In order of name."""
    rate: RateStatus | None = None
    """Only a rate limit has this, once a caller has stated its terms."""
    deadlock: Cycle | None = None
    """A cycle that its waiters are in or behind, until one request gets ``DeadlockError``."""
