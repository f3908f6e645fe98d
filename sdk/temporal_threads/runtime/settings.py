"""What a worker tells the workflows that it runs."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

from temporal_threads.runtime.traffic import SignalTraffic
from temporal_threads.runtime.tuning import Tuning
from temporal_threads.runtime.waker import Waker


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The server's limits, which the library stays under. The defaults are Temporal's.

    They decide which commands a workflow sends, so every worker and replayer of a task queue
    needs the same ones, and a change is a change of workflow code.
    """

    history_events: int = 51_200
    history_bytes: int = 50 * 1024 * 1024
    signals: int = 10_000
    """Signals that one run may receive."""
    pending: int = 2_000
    """Activities, child workflows and outgoing signals that a run may have open, each."""
    nexus_operations: int = 30
    """Nexus operations that a run may have open."""
    payload_bytes: int = 2 * 1024 * 1024
    task_bytes: int = 4 * 1024 * 1024
    """All the commands of one workflow task."""

    def __post_init__(self) -> None:
        for limit in fields(self):
            value = getattr(self, limit.name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"Limits.{limit.name} must be a positive integer, not {value!r}")


@dataclass
class Settings:
    """What all the runs of one worker or replayer share."""

    limits: Limits
    tuning: Tuning
    workflow_types: frozenset[str] | None = None
    """The types that the worker has registered, or None if it may run any type."""
    activity_types: frozenset[str] = frozenset()
    """The worker's activities. Other workers may serve more, so this is only for log hints."""
    transforms_payloads: bool = False
    """Whether a codec or external storage may make a payload smaller than the workflow made it."""
    skips_time: bool = False
    """Whether the worker is on the time-skipping server. Workflow code asks ``time_is_skipped``."""
    traffic: SignalTraffic = field(default_factory=SignalTraffic)
    """The signals to locks, and to runs that have used the library."""
    waker: Waker = field(init=False)

    def __post_init__(self) -> None:
        self.waker = Waker(self.tuning.paced_round_trip_seconds)
