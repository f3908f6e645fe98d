"""Durations as users give them: a ``timedelta``, or a number of seconds."""

from datetime import timedelta

Duration = timedelta | float

MAX_SECONDS = 100 * 365 * 86400.0
"""The longest timer that the server keeps."""


def seconds(duration: Duration, name: str, *, positive: bool = False) -> float:
    """Check the argument called ``name`` and give it in seconds."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    elif isinstance(duration, bool) or not isinstance(duration, int | float):
        raise TypeError(f"{name} must be a timedelta or a number of seconds, not {duration!r}")
    if not 0 <= duration <= MAX_SECONDS or (positive and duration == 0):
        least = "more than zero" if positive else "zero or more"
        raise ValueError(f"{name} must be {least} and at most 100 years, not {duration!r} seconds")
    return float(duration)
