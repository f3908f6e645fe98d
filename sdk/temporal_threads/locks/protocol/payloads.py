"""Turning one value of the lock protocol into a payload, and back."""

from __future__ import annotations

import json
from typing import TypeVar

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from temporal_threads.locks.protocol.names import NEWEST_VERSION
from temporal_threads.runtime import wire
from temporal_threads.runtime.durations import MAX_SECONDS

MAX_DURATION_MS = int(MAX_SECONDS * 1000)
_MAX_NAME_BYTES = 1000

M = TypeVar("M", bound=Message)


class NewerProtocolError(Exception):
    """A lock message needs a later protocol version than this worker has.

    This is not a Temporal failure, so it fails the workflow task and a newer worker can take over.
    """


def encode(value: Message | str | int) -> RawValue:
    """Make a payload that bypasses the codec, so that workers with different codecs can read it."""
    return wire.encode(value, clear=True)


def decode(value: object, kind: type[M]) -> M:
    """Read a message from a payload, or from the dict that a converter made of one.

    Raises ``ValueError`` if it is malformed, and ``NewerProtocolError`` if it is too new.
    """
    plain = json_value(value)
    # The version is checked first, because a newer version's message may not even parse.
    version = plain.get("version") if isinstance(plain, dict) else None
    if isinstance(version, int) and version > NEWEST_VERSION:
        raise NewerProtocolError(
            f"a lock message needs protocol version {version}, and this worker has "
            f"{NEWEST_VERSION}: upgrade temporal-threads here"
        )
    return wire.decode(plain, kind)


def decode_name(value: object, complaint: str) -> str:
    """Read a workflow ID or a signal's name, or raise ``ValueError(complaint)``."""
    name = json_value(value)
    if not isinstance(name, str) or not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        raise ValueError(complaint)
    return name


def json_value(value: object) -> object:
    """Parse a payload as JSON. A value that a converter has parsed already is given back."""
    payload = value.payload if isinstance(value, RawValue) else value
    return json.loads(payload.data) if isinstance(payload, Payload) else value
