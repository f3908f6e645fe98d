"""The terms of a request that came after the first release: their limits, and their versions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from temporal_threads.locks.protocol.names import CARRY_VERSION, LAB_VERSION, VERSION
from temporal_threads.locks.protocol.rates import check_take
from temporal_threads.proto.locks_pb2 import Group, Member, Request, State

FIRST_PRIORITY = 1
DEFAULT_PRIORITY = 3
LAST_PRIORITY = 5
MAX_PERMITS = 1_000
MAX_READERS = 1_000
"""How many readers may hold a mutex at once. Any more wait for their turn."""
MAX_GROUP_SIZE = 50


def priority_of(request: Request) -> int:
    return request.priority or DEFAULT_PRIORITY


def stated_priority(priority: int) -> int:
    """Give ``priority`` as a message states it. The default is absent, as in the first release."""
    return 0 if priority == DEFAULT_PRIORITY else priority


class HeldPermits(NamedTuple):
    """What a caller knows of one lease that stands in the way of its request."""

    request_count: int
    is_resized: bool


def leaves_no_room(held: Iterable[HeldPermits], request: Request) -> bool:
    """Say whether these leases are sure to leave too few permits for ``request``.

    Only the lock knows the size of a semaphore that was resized, so for that the answer is no.
    """
    leases = list(held)
    needed = sum(each.request_count or 1 for each in leases) + (request.count or 1)
    return needed > (request.permits or 1) and not any(each.is_resized for each in leases)


def drains_or_restores(change: Member) -> bool:
    return change.restore or change.HasField("drain")


def version_of_request(request: Request) -> int:
    """Give the protocol version that a host needs in order to keep these terms."""
    has_lab_terms = (
        request.shared
        or request.priority
        or request.count
        or request.deadline_deferred
        or request.HasField("group")
        or request.HasField("resize")
        or request.HasField("rate")
    )
    return LAB_VERSION if has_lab_terms else CARRY_VERSION if request.carry else VERSION


def version_of_state(state: State) -> int:
    """Give the protocol version that the reader of ``state`` needs."""
    if state.HasField("permits") or any(member.HasField("drain") for member in state.members):
        return LAB_VERSION
    if state.HasField("bucket") or any(loan.priority for loan in state.loans):
        return LAB_VERSION
    versions = [version_of_request(ticket.request) for ticket in (*state.holders, *state.waiters)]
    versions += [CARRY_VERSION for notice in state.unsent if notice.carry]
    return max(versions, default=VERSION)


def check_lab_terms(request: Request) -> None:
    """Raise ``ValueError`` if a request that a lock has received could never be served as it is."""
    if version_of_request(request) < LAB_VERSION:
        return
    if request.version < LAB_VERSION:
        raise ValueError(f"its terms need version {LAB_VERSION}")
    if request.priority > LAST_PRIORITY:
        raise ValueError(f"its priority is over {LAST_PRIORITY}")
    if request.resize.permits > MAX_PERMITS:
        raise ValueError(f"its size is over {MAX_PERMITS}")
    if request.shared and (request.permits or request.count or request.loan):
        raise ValueError("a shared request has no permits or count, and is no loan")
    if request.HasField("rate"):
        check_take(request)
    group = request.group
    if request.HasField("group") and not (group.id and group.index < group.size <= MAX_GROUP_SIZE):
        raise ValueError(f"its group needs an id, a size up to {MAX_GROUP_SIZE} and a lower index")


def in_group(
    parts: Iterable[Request], group_id: str, *, across_runs: bool = False
) -> list[Request]:
    """Give copies of a group's terms that name the group."""
    named = []
    for part in parts:
        terms = Request(group=Group(id=group_id, across_runs=across_runs))
        terms.MergeFrom(part)
        named.append(terms)
    return named
