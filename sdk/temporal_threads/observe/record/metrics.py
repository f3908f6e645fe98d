"""Metrics, through the process's OpenTelemetry meter provider."""

from __future__ import annotations

from functools import lru_cache

from opentelemetry.metrics import MeterProvider, get_meter_provider
from temporalio import workflow

from temporal_threads.locks.protocol import fit

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 14400, 86400)
_WAITERS = (0, 1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000)


class Instruments:
    """The library's metrics on one meter provider. docs/observing.md lists them."""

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


def instruments() -> Instruments | None:
    """Give the metrics, or None during replay, when everything has been counted before."""
    return None if workflow.unsafe.is_replaying() else _instruments_of(get_meter_provider())


def lock_attributes(kind: str, namespace: str) -> dict[str, str]:
    """The resource is left out: there may be one for each customer, and each would be a series."""
    return {"temporal_threads.lock.kind": kind, "temporal_threads.lock.namespace": fit(namespace)}
