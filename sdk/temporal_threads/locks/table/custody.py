"""Which run has a lease that is carried over continue-as-new.

The lease keeps its ticket, and so its key, token and deadline. Only the run whose close ends it
changes. Each ``Custody`` message states all of that, so any may be repeated, late or missing.
"""

from __future__ import annotations

from typing import NamedTuple

from temporal_threads.locks.protocol import CARRY_VERSION
from temporal_threads.proto.locks_pb2 import Custody, Notice, Ticket


class HoldingRun(NamedTuple):
    """The run whose close ends a lease. A Go caller's has no run ID, which means its latest run."""

    workflow_id: str
    run_id: str
    hands_over: bool
    """If that run has continued as new, the run that followed it counts instead."""


def holding_run(holder: Ticket) -> HoldingRun:
    run_id = holder.custody.run_id or holder.request.run_id
    return HoldingRun(holder.workflow_id, run_id, holder.custody.stage == Custody.HANDED_OVER)


def is_unclaimed(holder: Ticket) -> bool:
    """Say whether one run has handed the lease over, and the next has not asked for it."""
    return holder.custody.stage != Custody.CLAIMED


def note(holder: Ticket, custody: Custody) -> None:
    """Keep what a holder's run says, unless a later message has overtaken it."""
    if holder.request.carry and custody.number > holder.custody.number:
        kept = Custody(number=custody.number, run_id=custody.run_id, stage=custody.stage)
        holder.custody.CopyFrom(kept)


def closed_message(token: int, number: int) -> Custody:
    """Make the message which says that the ``holding_run`` as of that ``number`` has closed.

    It has to travel as a signal. The run may have handed the lease over just before it closed, and
    only a signal is sure to reach the lock after that news.
    """
    return Custody(version=CARRY_VERSION, token=token, number=number, closed=True)


def is_current(holder: Ticket, closed: Custody) -> bool:
    """Say whether a ``closed_message`` is about the run that has the lease now."""
    return holder.request.carry and closed.number == holder.custody.number


def addressee(notice: Notice) -> str:
    """Give the run to send ``notice`` to, or "" for its workflow's latest.

    A carried lease may be passing from one run to the next while news of it is on its way.
    """
    follows_lease = notice.carry and notice.kind in (Notice.EXTENDED, Notice.REVOKED)
    return "" if follows_lease else notice.run_id
