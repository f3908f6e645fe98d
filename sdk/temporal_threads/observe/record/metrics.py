"""Metrics, through the process's OpenTelemetry meter provider."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from opentelemetry.metrics import MeterProvider, get_meter_provider
from temporalio import workflow

from temporal_threads.locks.protocol import fit
from temporal_threads.runtime.run import Run

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 14400, 86400)
_WAITERS = (0, 1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000)
_REMEMBERED_RUNS = 10_000


class Instruments:
    """The library's metrics on one meter provider. docs/guides/observing.md lists them."""

    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter("temporal_threads")
        self.lock_wait = meter.create_histogram(
            "temporal_threads.lock.wait.duration",
            "s",
            "From asking for a lock to the answer",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self.lock_hold = meter.create_histogram(
            "temporal_threads.lock.hold.duration",
            "s",
            "From getting a lease to releasing or losing it",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self.queue_length = meter.create_histogram(
            "temporal_threads.lock.queue.length",
            "{request}",
            "A lock's waiters, each time that their number changes",
            explicit_bucket_boundaries_advisory=_WAITERS,
        )
        self.leases_lost = meter.create_counter(
            "temporal_threads.lock.leases.lost", "{lease}", "Leases that ended before their release"
        )
        self.items = meter.create_counter(
            "temporal_threads.fan_out.items", "{item}", "Items of fan-outs that have ended"
        )


_instruments_of = lru_cache(maxsize=1)(Instruments)


@dataclass
class _Count:
    measurements: int = 0


@lru_cache(maxsize=_REMEMBERED_RUNS)
def _recorded_in_process(run_id: str) -> _Count:
    return _Count()


def _taken_in_run(run: Run) -> _Count:
    return _Count()


def instruments(run: Run) -> Instruments | None:
    """Give the metrics for the run's next measurement, or None if that has been recorded before.

    It has during replay, and when this process repeats a workflow task. The server rejects a run's
    last task, for one, if a timer fired or a signal came meanwhile.
    """
    taken = run.part(_taken_in_run)
    taken.measurements += 1
    if workflow.unsafe.is_replaying():
        return None
    recorded = _recorded_in_process(run.info.run_id)
    if taken.measurements <= recorded.measurements:
        return None
    recorded.measurements = taken.measurements
    return _instruments_of(get_meter_provider())


def lock_attributes(kind: str, namespace: str) -> dict[str, str]:
    """The resource is left out: there may be one for each customer, and each would be a series."""
    return {"temporal_threads.lock.kind": kind, "temporal_threads.lock.namespace": fit(namespace)}
