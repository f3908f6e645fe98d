"""What a worker tells the workflows that it runs."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

from temporal_threads.runtime.traffic import SignalTraffic
from temporal_threads.runtime.tuning import Tuning
from temporal_threads.runtime.waker import Waker


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The server's limits, which the library stays under. The defaults are Temporal's.

    If your server has others, pass them as in ``ThreadsPlugin(limits=Limits(pending=500))``.
    Limits decide which commands a workflow sends. So every worker and replayer of a task queue
    needs the same ones, and changing them is a change of workflow code.

    Raises:
        ValueError: A limit is not a positive integer.
    """

    history_events: int = 51_200
    """The number of events that one run's history may have."""
    history_bytes: int = 50 * 1024 * 1024
    """The size that one run's history may have."""
    signals: int = 10_000
    """The number of signals that one run may receive."""
    pending: int = 2_000
    """How many activities a run may have open; likewise child workflows, and outgoing signals."""
    nexus_operations: int = 30
    """The number of Nexus operations that a run may have open."""
    payload_bytes: int = 2 * 1024 * 1024
    """The size that one call's arguments, or one result, may have."""
    task_bytes: int = 4 * 1024 * 1024
    """The size that the commands of one workflow task may have together."""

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
