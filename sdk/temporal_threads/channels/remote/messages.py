"""What both sides of a remote channel agree on. channels.proto defines the messages."""

from __future__ import annotations

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload

REQUEST_ID = "channels"
"""The ID of every request about channels, and so of every reply."""

FIRST_ALLOWANCE = 4 * 1024
"""The bytes that a run of a child may send before it has heard from its parent."""
IDLE_ALLOWANCE = 64 * 1024
"""The most bytes that a child keeps for steps that it has yet to make."""
VALUE_OVERHEAD = 64
"""What a case or a value is counted as, on top of its payload."""
MAX_CREDIT = 1000
"""So many values can be converted in a small part of one workflow task."""


def pack(message: Message) -> Payload:
    """Make a payload in which users' values take no more room than they do alone."""
    return Payload(metadata={"encoding": b"binary/plain"}, data=message.SerializeToString())
