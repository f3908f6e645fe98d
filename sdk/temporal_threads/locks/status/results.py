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
    """The ID of its workflow. For a script or an activity, that is a proxy which stands in for it.
    """
    resource: str
    """The name of the resource, or of the pool's member, that it holds."""
    token: int
    """The lease's fencing token."""
    state: HolderState
    """The state of the lease.

    - ``"held"``: it is valid.
    - ``"unclaimed"``: it was carried over continue-as-new, and the new run has not asked for it.
    - ``"ending"``: it is over, and the lock is giving the holder's work time to stop.
    """
    shared: bool
    """Whether it holds as a reader."""
    count: int
    """How many permits of a semaphore it holds. For the other kinds of lock this is 1."""
    priority: int
    """The priority that it asked with."""
    granted_at: datetime
    """When the lease was granted."""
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
    """A workflow's ID, or the client identity of a script or an activity."""
    workflow_id: str
    """The ID of its workflow. For a script or an activity, that is a proxy which stands in for it.
    """
    asked_at: datetime
    """When the request joined the queue."""
    priority: int
    """The priority that it asked with."""
    level: int
    """The priority to which it has risen by waiting."""
    shared: bool
    """Whether it asks as a reader."""
    count: int
    """How many permits of a semaphore, members of a pool or tokens it waits for."""
    wants: tuple[Mapping[str, str], ...]
    """The labels that each member it asks for must have. Empty unless the lock is a pool."""
    same: tuple[str, ...]
    """The names of the labels in which those members must agree."""
    why: str | None
    """Why a pool cannot grant this request yet. None for the other kinds of lock."""


@dataclass(frozen=True, kw_only=True)
class DrainStatus:
    """Who has drained a member, when and why."""

    by: str
    """Who drained it: by default a workflow's ID or a client's identity."""
    at: datetime
    """When it was drained."""
    reason: str
    """The reason that was given, or an empty string."""


@dataclass(frozen=True, kw_only=True)
class MemberStatus:
    """A member of a pool."""

    name: str
    """The member's name."""
    labels: Mapping[str, str]
    """The labels with which it was last added."""
    state: MemberState
    """The state of the member.

    - ``"free"``: it has no holder, and may be granted.
    - ``"drained"``: it is out of service, and has no holder.
    - ``"held"``: this pool has leased it.
    - ``"held directly"``: its holder got it from ``Mutex``, or from another pool.
    - ``"removed"``: it has left the pool, but is still held.
    """
    holder: HolderStatus | None
    """Its holder, if any. Of several readers that have locked it directly, this is the earliest."""
    drain: DrainStatus | None
    """Who drained it and why, or None if it is in service."""


@dataclass(frozen=True, kw_only=True)
class RateStatus:
    """The terms that a rate limit keeps to, and its tokens."""

    rate: float
    """How many tokens it gains in each ``per``."""
    per: float
    """The period of ``rate``, in seconds."""
    burst: int
    """How many tokens it can save up."""
    available: int
    """The tokens in the bucket. If anyone waits, they are being saved for the first waiter."""


@dataclass(frozen=True, kw_only=True)
class LockStatus:
    """A lock of any kind, or a rate limit, at one moment.

    Two statuses are equal if nothing changed between them. Times are in UTC and, except for
    ``read_at``, on the server's clock.
    """

    kind: AddressKind
    """One of ``"mutex"``, ``"semaphore"``, ``"pool"`` and ``"rate"``."""
    namespace: str
    """The lock namespace."""
    name: str
    """The name of the resource, semaphore, pool or rate limit."""
    read_at: datetime = field(compare=False)
    """When the lock was read, on this machine's clock."""
    task_queue: str
    """The task queue of the lock's workflow."""
    served: bool
    """Whether a worker serves ``task_queue``. If none does, nothing changes until one comes."""
    permits: int | None
    """A semaphore's size. One that is unused, and was never resized, has none."""
    resized: bool
    """Whether ``permits`` was set by ``resize``, and not by the callers."""
    holders: tuple[HolderStatus, ...]
    """The holders, in the order of their grants. A pool's are in the order of its members."""
    waiters: tuple[WaiterStatus, ...]
    """The waiters, in the order of service. A pool passes over those that it cannot serve."""
    members: tuple[MemberStatus, ...]
    """A pool's members, in order of name. The other kinds of lock have none."""
    rate: RateStatus | None = None
    """A rate limit's terms and tokens, once a caller has stated the terms. Otherwise None."""
    deadlock: Cycle | None = None
    """A cycle that its waiters are in or behind, until one request gets ``DeadlockError``."""
