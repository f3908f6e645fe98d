"""A lock's status as ``--json`` prints it.

Every field of the status is a key. Beside those are durations, counted to when the lock was read.
"""

from __future__ import annotations

from dataclasses import asdict
from datetime import datetime

from temporal_threads.locks.status.results import HolderStatus, LockStatus, WaiterStatus


def status_json(status: LockStatus) -> dict[str, object]:
    now = status.read_at
    return {
        **asdict(status),
        "holders": [holder_json(holder, now) for holder in status.holders],
        "waiters": [_waiter_json(waiter, now) for waiter in status.waiters],
        "members": [
            {**asdict(member), "holder": member.holder and holder_json(member.holder, now)}
            for member in status.members
        ],
    }


def holder_json(holder: HolderStatus, now: datetime) -> dict[str, object]:
    return {
        **asdict(holder),
        "held_seconds": seconds_between(holder.granted_at, now),
        "left_seconds": seconds_left(holder, now),
    }


def _waiter_json(waiter: WaiterStatus, now: datetime) -> dict[str, object]:
    return {
        **asdict(waiter),
        "waited_seconds": seconds_between(waiter.asked_at, now),
        "labels": waiter.wants[0] if waiter.wants else {},
    }


def seconds_left(holder: HolderStatus, now: datetime) -> float | None:
    """Give the time until the lease or its grace period ends, or None if it has no limit.

    An ending lease has no limit while work is reported to be running.
    """
    ends = holder.grace_ends_at or holder.deadline
    if ends is None or (holder.state == "ending" and holder.still_running):
        return None
    return seconds_between(now, ends)


def seconds_between(start: datetime, end: datetime) -> float:
    """Give at least zero, since this machine's clock may differ from the server's."""
    return round(max((end - start).total_seconds(), 0), 3)
