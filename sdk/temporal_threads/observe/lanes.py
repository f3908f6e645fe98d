"""What a timeline is made of. Times are seconds since 1970, and an end of 0 has not come yet."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from temporal_threads.errors import ThreadInfo

Kind = Literal["activity", "timer", "child", "wait", "hold"]


@dataclass
class Bar:
    kind: Kind
    label: str
    began: float
    ended: float = 0
    started: float | None = None
    """When an activity's last attempt began; 0 while it is queued."""
    outcome: str = ""
    failure: str = ""
    details: list[str] = field(default_factory=list)
    lock_id: str = ""
    token: int = 0


@dataclass
class Lane:
    path: str
    name: str
    status: str = ""
    began: float = 0
    ended: float = 0
    failure: str = ""
    details: list[str] = field(default_factory=list)
    waits: list[str] = field(default_factory=list)
    """What it waits for at the end, where no bar shows that."""
    bars: list[Bar] = field(default_factory=list)


@dataclass
class Section:
    """One thread tree, or the locks."""

    title: str
    subtitle: str = ""
    lanes: dict[str, Lane] = field(default_factory=dict)

    def lane(self, thread: ThreadInfo) -> Lane:
        if thread.path not in self.lanes:
            self.lanes[thread.path] = Lane(thread.path, thread.name)
        return self.lanes[thread.path]


@dataclass
class Timeline:
    title: str
    now: float
    sections: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What it lacks, and why."""
