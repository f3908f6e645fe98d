"""The caps and timings of one lock."""

from __future__ import annotations

from dataclasses import dataclass, replace

from temporal_threads.proto.locks_pb2 import HostLimits
from temporal_threads.runtime.settings import Limits
from temporal_threads.runtime.tuning import Tuning

_DEFAULT_PAYLOAD_BYTES = 2 * 1024 * 1024
# The lock's other arguments are carried beside its table, and do not shrink with the limit.
_OTHER_ARGUMENT_BYTES = 4_096


@dataclass(frozen=True, kw_only=True)
class TableConfig:
    """The figures of ``Tuning`` that a lock goes by, in the table's units.

    ``Tuning`` says what each one means.
    """

    max_waiters: int
    max_bytes: int
    idle_ms: int
    loan_term_ms: int
    loan_repeat_ms: int
    quiet_probe_ms: int
    ageing_ms: int
    group_arrival_ms: int
    payload_bytes: int = 0
    """The server's limit on a payload if it is below the default, and otherwise 0."""

    @classmethod
    def of(cls, tuning: Tuning) -> TableConfig:
        return cls(
            max_waiters=tuning.max_waiters,
            max_bytes=tuning.max_table_bytes,
            idle_ms=round(tuning.lock_idle_seconds * 1000),
            loan_term_ms=round(tuning.loan_term_seconds * 1000),
            quiet_probe_ms=round(tuning.quiet_probe_seconds * 1000),
            loan_repeat_ms=round(tuning.loan_repeat_seconds * 1000),
            ageing_ms=round(tuning.priority_ageing_seconds * 1000),
            group_arrival_ms=round(tuning.group_arrival_seconds * 1000),
        )

    def within_payload(self, payload_bytes: int) -> TableConfig:
        """Give these figures for a server with that limit on a payload. A 0 changes nothing."""
        if not 0 < payload_bytes < (self.payload_bytes or _DEFAULT_PAYLOAD_BYTES):
            return self
        smaller = replace(self, payload_bytes=payload_bytes)
        return replace(
            smaller, max_bytes=min(self.max_bytes, smaller.scaled(Tuning().max_table_bytes))
        )

    @property
    def spare_ticket_bytes(self) -> int:
        """The room that tickets have even if a pool's members take all of ``max_bytes``."""
        return self.max_bytes // 32

    def scaled(self, size: int) -> int:
        """Give the part of this server's payload that ``size`` is of a default payload."""
        if not self.payload_bytes:
            return size
        room = self.payload_bytes - min(_OTHER_ARGUMENT_BYTES, self.payload_bytes // 4)
        return size * room // _DEFAULT_PAYLOAD_BYTES


def host_limits(limits: Limits) -> HostLimits:
    """Give the limits that a lock's workflow keeps to, and passes from run to run."""
    is_lowered = limits.payload_bytes < _DEFAULT_PAYLOAD_BYTES
    return HostLimits(
        history_events=limits.history_events,
        history_bytes=limits.history_bytes,
        signals=limits.signals,
        payload_bytes=limits.payload_bytes if is_lowered else 0,
    )
