"""Serializing the user's values and failures, and packing many of them into one field.

The user's converter converts each value once, and the value then travels as a serialized
``Payload``. So a fan-out's workflow can count, split and forward values whose types it does not
know.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.common import RawValue
from temporalio.converter import FailureConverter, PayloadConverter

from temporal_threads import compat
from temporal_threads.proto.fanout_pb2 import PackedValues

JSON_METADATA = Payload(metadata={"encoding": b"json/plain"}).SerializeToString()
"""The bytes that a serialized payload begins with, if the default converter wrote it as JSON."""

_NONE = Payload(metadata={"encoding": b"binary/null"}).SerializeToString()
# A payload with less than 128 bytes of JSON is one of these, by that length, and then the JSON.
# Joining and cutting bytes takes a fraction of the time that a Payload object does.
_SHORT_HEADS = {n: JSON_METADATA + bytes([0x12, n]) for n in range(1, 128)}
_SHORT_HEAD_BYTES = len(_SHORT_HEADS[1])

_MAX_PREFIX_BYTES = 100
# Protobuf cannot parse a message that is nested a hundred deep.
_MAX_CAUSES = 30


def serialize(converter: PayloadConverter, value: object) -> bytes:
    """Convert one of the user's values to a serialized ``Payload``."""
    return serializer(converter)(value)


def serializer(converter: PayloadConverter) -> Callable[[object], bytes]:
    """Give ``serialize`` for one converter, which is several times as fast over many values."""
    shortcut = compat.json_shortcut(converter)

    def serialize_one(value: object) -> bytes:
        if shortcut:
            try:
                if value is None:
                    return _NONE
                data = shortcut.write(value)
                if head := _SHORT_HEADS.get(len(data)):
                    return head + data
                return JSON_METADATA + Payload(data=data).SerializeToString()
            except Exception:
                pass  # The converter decides below what to make of the value, or what to raise.
        return payload_bytes(converter.to_payloads((value,))[0])

    return serialize_one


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
    if (shortcut := compat.json_shortcut(converter)) and all(
        value.startswith(JSON_METADATA) or value == _NONE for value in values
    ):
        # If this raises, the converter decides below what to make of the values, or what to raise.
        with suppress(Exception):
            read = shortcut.reader(hint)
            return [None if value == _NONE else read(_data_of(value)) for value in values]
    payloads = [*map(Payload.FromString, values)]
    return converter.from_payloads(payloads, [hint] * len(payloads) if hint else None)


def _data_of(value: bytes) -> bytes:
    head, data = value[:_SHORT_HEAD_BYTES], value[_SHORT_HEAD_BYTES:]
    return data if head == _SHORT_HEADS.get(len(data)) else Payload.FromString(value).data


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
    return pack([*map(serializer(converter), values)])


def unpack(packed: bytes) -> list[bytes]:
    """Give the values that ``pack`` was given."""
    return _with_prefix(PackedValues.FromString(packed))


def unpack_indexed(packed: bytes) -> dict[int, bytes]:
    """Give the values that ``pack`` was given, by the indexes of their items."""
    values = PackedValues.FromString(packed)
    return dict(zip(values.indexes, _with_prefix(values), strict=True))


def unpack_from(first: int, packed: bytes) -> tuple[Sequence[int], list[bytes]]:
    """Give the indexes and the values. Those packed without indexes follow on from ``first``."""
    values = PackedValues.FromString(packed)
    return [*values.indexes] or range(first, first + len(values.rests)), _with_prefix(values)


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
