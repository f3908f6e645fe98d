"""The data of a timeline: sections, which have lanes, which have bars.

Times are seconds since 1970. An ``ended`` of 0 means that the item has not ended.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from temporal_threads.errors import ThreadInfo

BarKind = Literal[
    "activity",
    "timer",
    "child",
    "wait",
    "hold",
    "operator",
    "direct",
    "grace",
    "unserved",
    "drain",
    "absent",
]
"""The last five are only on the timeline of a lock: a member that is locked directly, the grace
period after a lease, a wait that got nothing, and a member that is drained or not in the pool."""


@dataclass
class Bar:
    """An activity, timer, child workflow, lock hold, or wait for a lock or an operator."""

    kind: BarKind
    label: str
    began: float
    ended: float = 0
    started: float | None = None
    """When an activity's last attempt began, or 0 while it is queued. Other bars have None."""
    outcome: str = ""
    failure: str = ""
    details: list[str] = field(default_factory=list)
    lock_id: str = ""
    token: int = 0
    filled: float = 1
    """If it stands for several bars, the share of its length that they fill."""


@dataclass
class Lane:
    """One row of the timeline. It stands for a thread or, if ``path`` is empty, for a lock."""

    path: str
    name: str
    status: str = ""
    began: float = 0
    ended: float = 0
    failure: str = ""
    details: list[str] = field(default_factory=list)
    waits: list[str] = field(default_factory=list)
    """What the thread is waiting for at the end of the timeline, unless a bar shows that."""
    bars: list[Bar] = field(default_factory=list)


@dataclass
class Section:
    """A titled group of lanes: those of one thread tree, or those of all the locks."""

    title: str
    subtitle: str = ""
    lanes: dict[str, Lane] = field(default_factory=dict)

    def lane(self, thread: ThreadInfo) -> Lane:
        """Return the thread's lane, after adding it if it is new."""
        if thread.path not in self.lanes:
            self.lanes[thread.path] = Lane(thread.path, thread.name)
        return self.lanes[thread.path]


@dataclass
class Timeline:
    """Everything that one page shows. Items that have not ended are drawn up to ``now``."""

    title: str
    now: float
    sections: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What is missing from the timeline, and why."""
    since: float = 0
    """If this is set, the page shows the time from then until ``now``, by the clock."""
