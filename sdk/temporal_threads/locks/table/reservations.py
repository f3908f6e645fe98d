"""When a pool keeps the loan of a member that it has reserved for a group.

A loan whose term has merely ended stays, so that a long wait costs nothing. One that somebody else
wants goes back, so that a group which waits holds nobody up outside its pool. But callers that lock
the members directly could then starve it. So a group that has yielded several times keeps its next
loan, for as long again as it has waited. It keeps loans only in the order of their mutexes' IDs, as
``lock_all`` does, and never for ever, so this causes no deadlock.
"""

from __future__ import annotations

from temporal_threads.locks.table.planning import Reservation
from temporal_threads.proto.locks_pb2 import Loan

_YIELDS_BEFORE_KEEPING = 3
_SHORTEST_KEEP_MS = 1_000


def keeps(reservation: Reservation | None, loan: Loan, now: int, *, is_wanted: bool) -> bool:
    """Say whether a loan that is due to go back stays. This updates the loan and the group."""
    if reservation is None:
        return False
    if now < loan.kept_until_ms:
        return True
    has_had_its_time, loan.kept_until_ms = loan.kept_until_ms > 0, 0
    if not is_wanted:
        return True
    leader = reservation.leader
    may_keep = reservation.is_in_order and leader.loans_yielded >= _YIELDS_BEFORE_KEEPING
    if may_keep and not has_had_its_time:
        loan.kept_until_ms = now + max(now - leader.asked_ms, _SHORTEST_KEEP_MS)
        return True
    leader.loans_yielded = min(leader.loans_yielded + 1, _YIELDS_BEFORE_KEEPING)
    return False
