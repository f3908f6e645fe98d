"""Making serialized failures fit in less room, at the least cost to whoever reads them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from temporalio.api.failure.v1 import Failure

from temporal_threads.fanout.sizes import VALUE_OVERHEAD, packed_size

_MIN_MESSAGE_BYTES = 20


def shorten_failures(failures: Sequence[bytes], room: int) -> Sequence[bytes]:
    """Shorten the longest of ``failures`` to one size, so that they take ``room`` bytes packed.

    The first may take a quarter of the room, so that there is one to find the cause by.
    """
    if not failures or packed_size(failures) <= room:
        return failures
    first, *others = failures
    first = shorten_failure(first, max(room // 4, room // len(failures) - VALUE_OVERHEAD))
    room -= len(first) + VALUE_OVERHEAD * len(failures)
    max_size = room
    for position, size in enumerate(sorted(map(len, others))):
        max_size = room // (len(others) - position)
        if size > max_size:
            break
        room -= size
    return [first, *(shorten_failure(each, max_size) for each in others)]


def shorten_failure(serialized: bytes, max_size: int) -> bytes:
    """Leave out parts of a failure until it takes ``max_size`` bytes.

    Its type and the first words of its message stay, even if they take more.
    """
    if len(serialized) <= max_size:
        return serialized
    failure = Failure.FromString(serialized)
    for _ in _leave_out_parts(failure):
        if failure.ByteSize() <= max_size:
            break
    else:
        message = failure.message.encode()
        length = max(len(message) - (failure.ByteSize() - max_size), _MIN_MESSAGE_BYTES)
        failure.message = message[:length].decode(errors="ignore")
    return failure.SerializeToString(deterministic=True)


def _leave_out_parts(failure: Failure) -> Iterator[None]:
    """Remove the stack traces, then the cause, then the details, and yield after each."""
    link = failure
    link.ClearField("stack_trace")
    while link.HasField("cause"):
        link = link.cause
        link.ClearField("stack_trace")
    yield
    failure.ClearField("cause")
    yield
    failure.ClearField("encoded_attributes")
    if failure.HasField("application_failure_info"):
        failure.application_failure_info.ClearField("details")
    if failure.HasField("timeout_failure_info"):
        failure.timeout_failure_info.ClearField("last_heartbeat_details")
    yield
