"""Ending a fan-out before the signals of its ``@thread`` items fill a history.

A workflow cannot continue as new while it has threads. Each pause is passed on to all of them, and
each use of a variable passes through it, so its history can grow for as long as they run.
"""

from __future__ import annotations

from functools import partial

from temporal_threads.errors import LimitError
from temporal_threads.fanout.workflow.children import RunningChildren
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.proto.fanout_pb2 import FanOutJob
from temporal_threads.runtime import shares
from temporal_threads.runtime.budget import SIGNAL_EVENTS, Budget
from temporal_threads.runtime.run import Run
from temporal_threads.threads.child.ancestor_client import is_refused_call
from temporal_threads.threads.child.ancestor_server import AncestorServer
from temporal_threads.threads.tree import LocalTree

# This is the room for one more pause of a thread, its resume and its cancel, if they share tasks.
_EVENTS_PER_THREAD = 2 * SIGNAL_EVENTS


def watch_item_traffic(
    run: Run, job: FanOutJob, events: EventQueue, children: RunningChildren
) -> None:
    """Have the coordinator's loop raise ``LimitError`` while the items can still be cancelled."""

    def check_pauses() -> None:
        needed = children.count * _EVENTS_PER_THREAD
        if needed and not run.part(Budget).has_room(shares.NEW_WORK, events=needed):
            raise LimitError(
                f"the running items of {job.threads.name}() have been paused or interrupted more "
                "often than a history can hold: use `fan-out pause`, which sends them nothing, or "
                "lower concurrency",
                limit="history_events",
            )

    def check_refusal(error: LimitError) -> None:
        if is_refused_call(error):
            raise too_many_calls(job, error)

    run.part(LocalTree).when_pauses_change(lambda: events.post(check_pauses))
    run.part(AncestorServer).on_refusal = lambda error: events.post(partial(check_refusal, error))


def too_many_calls(job: FanOutJob, refusal: LimitError) -> LimitError:
    """Make the error for items whose uses of their ancestors' variables have filled a history."""
    error = LimitError(
        f"the items of {job.threads.name}() have used their ancestors' variables more often than a "
        "history can hold: pass the values as arguments, and have the items return or store theirs",
        limit=refusal.limit,
    )
    error.__cause__ = refusal
    return error
