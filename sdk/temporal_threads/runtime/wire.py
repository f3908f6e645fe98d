"""The library's own messages as payloads.

Most are protobuf in its JSON form, labelled ``json/plain``, so that the Web UI and every SDK
can read them without our schema. They never pass through the user's payload converter.
"""

import json
from collections.abc import Mapping
from typing import TypeVar

from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

M = TypeVar("M", bound=Message)

CLEAR = "temporal-threads-clear"
"""A payload with this metadata key bypasses the user's codec and external storage."""

# These are made once, because every activity that a thread starts needs a header encoded.
_to_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode
_METADATA = {
    False: Payload(metadata={"encoding": b"json/plain"}),
    True: Payload(metadata={"encoding": b"json/plain", CLEAR: b"1"}),
}


def encode(value: Message | str | int, *, clear: bool = False) -> RawValue:
    """Make a payload of ``value``. One that is ``clear`` bypasses the user's codec."""
    plain = (
        value
        if isinstance(value, str | int)
        else MessageToDict(value, preserving_proto_field_name=True)
    )
    payload = Payload()
    payload.CopyFrom(_METADATA[clear])
    payload.data = _to_json(plain).encode()
    return RawValue(payload)


def encode_binary(message: Message) -> Payload:
    """Make a payload of a message with users' values in it, which JSON would make larger."""
    return Payload(metadata={"encoding": b"binary/plain"}, data=message.SerializeToString())


def encode_header(message: Message) -> Payload:
    """Make the value of a header, which must hold none of the user's values.

    It is clear, because temporalio may encode a header in a workflow and then not decode it for
    the activity, as it does under ``HeaderCodecBehavior.WORKFLOW_ONLY_CODEC``.
    """
    return encode(message, clear=True).payload


def decode(value: object, kind: type[M]) -> M:
    """Read a message from a payload, or from the dict that a converter made of one.

    Unknown fields are ignored. Raises ``ValueError`` for anything else.
    """
    if isinstance(value, RawValue):
        value = value.payload
    if isinstance(value, Payload):
        value = json.loads(value.data)
    if not isinstance(value, dict):
        raise ValueError(f"expected a {kind.__name__} object, got {type(value).__name__}")
    try:
        return ParseDict(value, kind(), ignore_unknown_fields=True)
    except ParseError as error:
        raise ValueError(str(error)) from None


def header(headers: Mapping[str, Payload], name: str, kind: type[M]) -> M | None:
    """Read the message in the header called ``name``, if there is such a header."""
    return decode(headers[name], kind) if name in headers else None
