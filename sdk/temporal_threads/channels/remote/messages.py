"""What both sides of a remote channel agree on. channels.proto defines the messages."""

from __future__ import annotations

REQUEST_ID = "channels"
"""The ID of every request about channels, and so of every reply."""

FIRST_ALLOWANCE = 4 * 1024
"""The bytes that a run of a child may send before it has heard from its parent."""
_MAX_IDLE_ALLOWANCE = 64 * 1024
VALUE_OVERHEAD = 64
"""What a case or a value is counted as, on top of its payload."""
MAX_CREDIT = 1000
"""So many values can be converted in a small part of one workflow task."""


def idle_allowance(last_size: int) -> int:
    """Give the bytes that a child keeps for its next step, which is likely to be like its last."""
    return min(max(last_size, FIRST_ALLOWANCE), _MAX_IDLE_ALLOWANCE)
