"""Following the processes that a killed subprocess leaves behind.

Killing a shell or a wrapper script does not stop the programs that it runs. Once it has died,
nothing says whose they were, so they are looked up just before. Only Linux can tell: without its
``/proc``, none are found.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class _Process(NamedTuple):
    pid: int
    started_at: bytes
    """It tells the process apart from a later one that is given the same ID."""


class Orphans:
    """The descendants of a process that was sent a signal. Several threads may use it."""

    def __init__(self) -> None:
        self._processes: set[_Process] = set()

    def add_descendants(self, pid: int) -> None:
        """Follow all that the process has started, at any depth."""
        parents = [pid]
        for parent in parents:
            for child in filter(None, map(_living, _children(parent))):
                self._processes.add(child)
                parents.append(child.pid)

    def living_pids(self) -> list[int]:
        """Give the IDs of those that still run, and follow what they have started meanwhile."""
        for process in self._processes.copy():
            if _living(process.pid) == process:
                self.add_descendants(process.pid)
            else:
                self._processes.discard(process)
        return [process.pid for process in self._processes.copy()]


def _children(pid: int) -> list[int]:
    found: list[int] = []
    # A process, or one of its threads, can end while it is being read.
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                found += map(int, (thread / "children").read_bytes().split())
    return found


def _living(pid: int) -> _Process | None:
    """Return the process with that ID, unless it has ended, collected by its parent or not."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    # The state and the other fields follow the program's name, which may hold spaces and brackets.
    fields = stat.rpartition(b")")[2].split()
    return None if fields[0] in (b"Z", b"X") else _Process(pid, started_at=fields[19])
