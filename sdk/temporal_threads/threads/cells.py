"""The storage of variables: a payload that one thread owns under a name."""

from __future__ import annotations

from temporalio.api.common.v1 import Payload

from temporal_threads.runtime.waiting import Notifier, WaitQueue


class Cell:
    """One declared variable, in the run of the thread that owns it.

    The tree keeps cells, and moves those of a failed child workflow to its parent. What their
    payloads mean is the business of the ``variables`` package.
    """

    def __init__(self, owner_path: str, payload: Payload, hint: object) -> None:
        self._owner_path = owner_path
        self._writes = 0
        self.payload = payload
        self.hint = hint
        """The declared type, or None if the cell came from a failed child workflow."""
        self.changed: Notifier = WaitQueue()

    @property
    def version(self) -> str:
        """A tag that differs after every write, and from that of any cell which this one hides."""
        return f"{self._owner_path}@{self._writes}"

    def store(self, payload: Payload) -> None:
        self.payload = payload
        self._writes += 1
        self.changed.wake_all(None)
