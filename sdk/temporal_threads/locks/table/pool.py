"""The former way to ask whether a pool is full. Use ``policies.pool.is_too_full_for`` instead."""

from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.policies.pool import is_too_full_for
from temporal_threads.proto.locks_pb2 import Member, State
from temporal_threads.runtime.tuning import Tuning


class PoolTable:
    """A pool's state, judged by the default ``Tuning``."""

    def __init__(self, state: State) -> None:
        self._state = state

    def is_too_full_for(self, member: Member) -> bool:
        return is_too_full_for(self._state, member, TableConfig.of(Tuning()))
