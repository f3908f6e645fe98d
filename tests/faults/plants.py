"""Bugs to plant in the library, to show that the fault run notices."""

from temporal_threads.locks.in_activity import guard
from temporal_threads.locks.recovery import predecessor
from temporal_threads.locks.table.policies.permits import PermitPolicy, agreed_permits
from temporal_threads.locks.table.policy import NextGrant
from temporal_threads.proto.locks_pb2 import State


def one_too_many():
    """A lock admits one more holder than it has permits."""
    right = PermitPolicy.next_grant

    def wrong(self):
        first = next(iter(self._table.waiters.values()), None)
        if first and len(self._table.holders) == agreed_permits(self._table, first):
            return NextGrant(first)
        return right(self)

    PermitPolicy.next_grant = wrong


def amnesia():
    """The successor of a terminated lock workflow forgets who holds the lock."""
    right = predecessor.rebuild_state

    def wrong(*args, **options):
        state = right(*args, **options)
        return State(next_token=state.next_token, members=state.members, pool=state.pool)

    predecessor.rebuild_state = wrong


def no_guard():
    """An activity runs on after its lease has ended."""

    async def all_is_well(self):
        return None

    guard._Guard.verdict = all_is_well


PLANTS = {plant.__name__.replace("_", "-"): plant for plant in (one_too_many, amnesia, no_guard)}
