"""The rules of each kind of lock. A new kind is a new ``GrantPolicy`` that is chosen here."""

from temporal_threads.locks.table.policies.permits import PermitPolicy
from temporal_threads.locks.table.policies.pool import PoolPolicy
from temporal_threads.locks.table.policies.rate import RatePolicy
from temporal_threads.locks.table.policy import GrantPolicy
from temporal_threads.locks.table.table import Table
from temporal_threads.proto.locks_pb2 import State


def policy_for(table: Table, state: State) -> GrantPolicy:
    """Make the policy for the kind of lock that ``state`` belongs to."""
    if state.HasField("bucket"):
        return RatePolicy(table, state)
    return PoolPolicy(table, state) if state.pool else PermitPolicy(table, state)
