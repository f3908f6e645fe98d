"""Serializing the user's values and failures, and packing many of them into one field.

The user's converter converts each value once, and the value then travels as a serialized
``Payload``. So a fan-out's workflow can count, split and forward values whose types it does not
know.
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
from temporal_threads.proto.fanout_pb2 import PackedValues

JSON_METADATA = Payload(metadata={"encoding": b"json/plain"}).SerializeToString()
"""The bytes that a serialized payload begins with, if the default converter wrote it as JSON."""

# Most items are integers or strings. The default converter takes ten times as long over those as
# these functions do, and gives the same bytes.
_FAST_ENCODERS: dict[type, Callable[[Any], str]] = {int: repr, str: json.JSONEncoder().encode}

_MAX_PREFIX_BYTES = 100
# Protobuf cannot parse a message that is nested a hundred deep.
_MAX_CAUSES = 30


def serialize(converter: PayloadConverter, value: object) -> bytes:
    """Convert one of the user's values to a serialized ``Payload``."""
    if (encode := _FAST_ENCODERS.get(type(value))) and compat.is_default_converter(converter):
        return JSON_METADATA + Payload(data=encode(value).encode()).SerializeToString()
    return payload_bytes(converter.to_payloads((value,))[0])


def payload_bytes(payload: Payload) -> bytes:
    """Serialize a payload as protobuf's default back end does, whichever one is in use.

    The back ends order a map differently, and the size of the packed bytes decides commands.
    """
    if len(payload.metadata) < 2:
        return payload.SerializeToString()
    rest = Payload()
    rest.CopyFrom(payload)
    rest.ClearField("metadata")
    keys = sorted(payload.metadata, key=lambda key: key.encode() + b"\xff")
    parts = [*(Payload(metadata={key: payload.metadata[key]}) for key in keys), rest]
    return b"".join(part.SerializeToString() for part in parts)


def deserialize(
    converter: PayloadConverter, values: Collection[bytes], hint: type | None
) -> list[Any]:
    """Convert serialized payloads back to the user's values, which all have the type ``hint``."""
    payloads = [*map(Payload.FromString, values)]
    if (
        hint in (int, str)
        and compat.is_default_converter(converter)
        and all(value.startswith(JSON_METADATA) for value in values)
    ):
        # Parsing them as one array is much faster. If any is of another type, the converter
        # decides below what to make of it.
        read: list[Any] = json.loads(b"[%b]" % b",".join([payload.data for payload in payloads]))
        if len(read) == len(payloads) and all(type(value) is hint for value in read):
            return read
    return converter.from_payloads(payloads, [hint] * len(payloads) if hint else None)


def raw(value: bytes) -> RawValue:
    """Wrap a serialized payload, so that temporalio sends it without converting it again."""
    return RawValue(Payload.FromString(value))


def pack(values: Sequence[bytes], indexes: Iterable[int] = ()) -> bytes:
    """Make a serialized ``PackedValues`` of ``values``, and of their items' ``indexes`` if any."""
    # A small value is mostly metadata that the others share, so the common prefix is stored once.
    # What the lowest and the highest value have in common, all values have in common.
    low, high = min(values, default=b""), max(values, default=b"")
    longest = min(len(low), _MAX_PREFIX_BYTES)
    cut = next((n for n in range(longest) if low[n] != high[n]), longest)
    rests = [value[cut:] for value in values]
    return PackedValues(prefix=low[:cut], rests=rests, indexes=indexes).SerializeToString()


def pack_all(converter: PayloadConverter, values: Iterable[object]) -> bytes:
    """Serialize the user's ``values``, and pack them."""
    return pack([serialize(converter, value) for value in values])


def unpack(packed: bytes) -> list[bytes]:
    """Give the values that ``pack`` was given."""
    return _with_prefix(PackedValues.FromString(packed))


def unpack_indexed(packed: bytes) -> dict[int, bytes]:
    """Give the values that ``pack`` was given, by the indexes of their items."""
    values = PackedValues.FromString(packed)
    return dict(zip(values.indexes, _with_prefix(values), strict=True))


def _with_prefix(values: PackedValues) -> list[bytes]:
    prefix = values.prefix
    return [prefix + rest for rest in values.rests]


def serialize_failure(converter: PayloadConverter, error: BaseException, max_size: int) -> bytes:
    """Convert ``error`` to a serialized ``Failure``.

    If that takes more than ``max_size`` bytes, it loses its cause and details. It keeps its type,
    the beginning of its message and the end of its stack trace.
    """
    failure = Failure()
    FailureConverter.default.to_failure(error, converter, failure)
    deepest = failure
    for _ in range(_MAX_CAUSES):
        if not deepest.HasField("cause"):
            break
        deepest = deepest.cause
    else:
        deepest.ClearField("cause")
    if failure.ByteSize() > max_size:
        for field in ("cause", "encoded_attributes"):
            failure.ClearField(field)
        if failure.HasField("application_failure_info"):
            failure.application_failure_info.ClearField("details")
        if failure.HasField("timeout_failure_info"):
            failure.timeout_failure_info.ClearField("last_heartbeat_details")
        failure.message = failure.message.encode()[: max_size // 2].decode(errors="ignore")
        failure.stack_trace = failure.stack_trace.encode()[-max_size // 4 :].decode(errors="ignore")
    return failure.SerializeToString(deterministic=True)


def deserialize_failure(converter: PayloadConverter, failure: bytes) -> BaseException:
    """Convert a serialized ``Failure`` to the exception that temporalio would raise for it."""
    return FailureConverter.default.from_failure(Failure.FromString(failure), converter)
