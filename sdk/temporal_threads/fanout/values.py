"""Many of the user's values in one payload, and how large each part of that may be.

A value is converted once, by the user's converter, and travels as its serialized ``Payload``.
So a fan-out's workflow can count, cut and forward values whose types it does not know.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.common import RawValue
from temporalio.converter import FailureConverter, PayloadConverter

from temporal_threads import compat
from temporal_threads.errors import LimitError
from temporal_threads.proto.fanout_pb2 import Values

VALUE_OVERHEAD = 10
"""The most that packing adds to a value: its tag, length and index."""
EFFORT_PER_MESSAGE = 100_000
"""What a caller can convert in one workflow task, far inside temporalio's two seconds."""
MIN_EFFORT = 10

_MAX_EFFORT = 100
_MAX_PREFIX = 100
_MESSAGE_OVERHEAD = 4096

# Integers and strings, the usual keys, take ten times as long to pass through the default
# converter as to write. These give the same bytes that it would.
_JSON = Payload(metadata={"encoding": b"json/plain"}).SerializeToString()
_SHORTCUTS: dict[type, Callable[[Any], str]] = {int: repr, str: json.JSONEncoder().encode}


class Sizes:
    """Shares of one payload, in bytes. What travels together never adds up to more than it."""

    def __init__(self, max_payload: int) -> None:
        # Our messages are JSON, where bytes are base64.
        room = max(max_payload * 3 // 4 - _MESSAGE_OVERHEAD, max_payload // 2)
        self.value = room * 7 // 8
        """One item, result or page."""
        self.batch = room // 8
        """The items of a batch, or its results before the last."""
        self.args = room // 32
        """The arguments that every item shares, and the loader's."""
        self.carried = self.value + room // 32
        """The items that a run hands to the next."""


def serialize(converter: PayloadConverter, value: Any) -> bytes:
    if (write := _SHORTCUTS.get(type(value))) and compat.is_default_converter(converter):
        return _JSON + Payload(data=write(value).encode()).SerializeToString()
    return converter.to_payloads((value,))[0].SerializeToString(deterministic=True)


def deserialize(converter: PayloadConverter, values: Collection[bytes], hint: Any) -> list[Any]:
    payloads = [*map(Payload.FromString, values)]
    if (
        hint in (int, str)
        and compat.is_default_converter(converter)
        and all(value.startswith(_JSON) for value in values)
    ):
        read: list[Any] = json.loads(b"[%b]" % b",".join([payload.data for payload in payloads]))
        if len(read) == len(payloads) and all(type(value) is hint for value in read):
            return read
    return converter.from_payloads(payloads, [hint] * len(payloads) if hint else None)


def raw(value: bytes) -> RawValue:
    return RawValue(Payload.FromString(value))


def weigh(values: Sequence[bytes]) -> int:
    return sum(map(len, values)) + VALUE_OVERHEAD * len(values)


def effort(value: bytes) -> int:
    """A guess at the work of converting it: a record with fields costs ten times a number."""
    return min(max(len(value) - len(_JSON), MIN_EFFORT), _MAX_EFFORT)


def pack(values: Sequence[bytes], indexes: Iterable[int] = ()) -> bytes:
    # A small value is mostly its metadata, which its neighbours share.
    low, high = min(values, default=b""), max(values, default=b"")
    most = min(len(low), _MAX_PREFIX)
    cut = next((n for n in range(most) if low[n] != high[n]), most)
    packed = Values(prefix=low[:cut], rests=[value[cut:] for value in values], indexes=indexes)
    return packed.SerializeToString()


def unpack(packed: bytes) -> list[bytes]:
    return _whole(Values.FromString(packed))


def unpack_indexed(packed: bytes) -> dict[int, bytes]:
    values = Values.FromString(packed)
    return dict(zip(values.indexes, _whole(values), strict=True))


def _whole(values: Values) -> list[bytes]:
    prefix = values.prefix
    return [prefix + rest for rest in values.rests]


def too_large(what: str, size: int, most: int, fix: str = "") -> LimitError:
    return LimitError(
        f"{what} takes {size:,} bytes, and a fan-out can carry {most:,} in one payload: "
        + (fix or "keep the data in a store and pass its key"),
        limit="payload_bytes",
    )


def serialize_failure(converter: PayloadConverter, error: BaseException, most: int) -> bytes:
    """``error`` as a Failure. One of more than ``most`` bytes keeps its type and its beginning."""
    failure = Failure()
    FailureConverter.default.to_failure(error, converter, failure)
    if failure.ByteSize() > most:
        for field in ("cause", "encoded_attributes"):
            failure.ClearField(field)
        if failure.HasField("application_failure_info"):
            failure.application_failure_info.ClearField("details")
        if failure.HasField("timeout_failure_info"):
            failure.timeout_failure_info.ClearField("last_heartbeat_details")
        failure.message = failure.message.encode()[: most // 2].decode(errors="ignore")
        failure.stack_trace = failure.stack_trace.encode()[-most // 4 :].decode(errors="ignore")
    return failure.SerializeToString(deterministic=True)


def deserialize_failure(converter: PayloadConverter, failure: bytes) -> BaseException:
    return FailureConverter.default.from_failure(Failure.FromString(failure), converter)
