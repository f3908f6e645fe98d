"""The arguments of the lock workflow: namespace, resource, Go timeout, and optionally a Start."""

from __future__ import annotations

from collections.abc import Sequence

from temporalio.common import RawValue

from temporal_threads.locks.protocol import go
from temporal_threads.locks.protocol.address import fit
from temporal_threads.locks.protocol.payloads import decode, encode
from temporal_threads.proto.locks_pb2 import Start


def start_args(namespace: str, resource: str, start: Start, go_timeout_ms: int) -> list[RawValue]:
    """Make the arguments with which to start a lock workflow, or to continue it as new."""
    names = [encode(fit(namespace)), encode(fit(resource))]
    return [*names, go.timeout_argument(go_timeout_ms), encode(start)]


def has_go_callers_timeout(args: Sequence[object]) -> bool:
    """Say whether the Go timeout in these arguments is one that a Go caller chose."""
    return len(args) == 3 or (
        len(args) > 3 and go.read_timeout_ms(args[2]) != go.DEFAULT_GO_TIMEOUT_MS
    )


def read_start(args: Sequence[object]) -> tuple[Start, int]:
    """Give the ``Start``, which is empty if a Go caller started the run, and the Go timeout."""
    start = decode(args[3], Start) if len(args) > 3 else Start()
    return start, go.read_timeout_ms(args[2] if len(args) > 2 else None)
