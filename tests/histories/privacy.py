"""Keeping the recording machine out of the recordings."""

import base64
import re
from contextlib import suppress
from unittest.mock import patch

from google.protobuf.message import Message
from temporalio.converter import DefaultFailureConverter

IDENTITY = "recorder"

# Replay reads none of them.
_DROPPED = {
    "stack_trace",
    "task_id",
    "binary_checksum",
    "worker_version",
    "request_id",
    "metering_metadata",
}
_TELLTALE = re.compile(rb'File \\*"|\w/\w+\.py\b|site-packages|\b\d+@[A-Za-z][\w.-]+')
_BASE64 = re.compile(rb'"([A-Za-z0-9+/]{12,}={0,2})"')


def without_tracebacks():
    """Failures also travel inside payloads, where they could not be scrubbed afterwards."""
    convert = DefaultFailureConverter.to_failure

    def to_failure(self, exception, payload_converter, failure):
        convert(self, exception, payload_converter, failure)
        scrub(failure)

    return patch.object(DefaultFailureConverter, "to_failure", to_failure)


def scrub(message: Message) -> None:
    for field, value in message.ListFields():
        if field.name in _DROPPED:
            message.ClearField(field.name)
        elif isinstance(value, Message):
            scrub(value)
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for item in value:
                scrub(item)


def leaks(data: bytes) -> list[bytes]:
    """Paths, tracebacks and default identities, however deep in base64."""
    found = _TELLTALE.findall(data)
    for encoded in _BASE64.findall(data):
        with suppress(ValueError):
            found += leaks(base64.b64decode(encoded))
    return found
