"""The caps and timings of one lock."""

from __future__ import annotations

from dataclasses import dataclass

from temporal_threads.runtime.tuning import Tuning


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

    @classmethod
    def of(cls, tuning: Tuning) -> TableConfig:
        return cls(
            max_waiters=tuning.max_waiters,
            max_bytes=tuning.max_table_bytes,
            idle_ms=round(tuning.lock_idle_seconds * 1000),
            loan_term_ms=round(tuning.loan_term_seconds * 1000),
            loan_repeat_ms=round(tuning.loan_repeat_seconds * 1000),
        )
