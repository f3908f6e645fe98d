"""The storage of variables: a payload that one thread owns under a name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.common import SearchAttributeKey

from temporal_threads.runtime.waiting import Notifier, WaitQueue

Join = Callable[[Sequence[Payload]], Payload]
"""Makes one list of several. It sends no command and counts no work, as a query may call it."""

_HIDDEN = Payload(metadata={"encoding": b"json/plain"}, data=b'"<secret>"')


class Cell:
    """One variable, in the run of the thread that owns it.

    The tree keeps cells, and moves those of a failed child workflow to its parent. What their
    payloads mean is the business of the ``variables`` package.

    Appended items are kept apart, each as a list of one, and are joined only for a reader.
    """

    def __init__(self, owner_path: str, payload: Payload, hint: Any) -> None:
        self._owner_path = owner_path
        self._writes = 0
        self._payload = payload
        self._appended: list[Payload] = []
        self._joined = 0
        """How many of the appended items ``_payload`` has in it."""
        self._join: Join | None = None
        self.size = payload.ByteSize()
        """The bytes of ``payload``, or a few more if items have been appended."""
        self.hint = hint
        """The declared type, or None if the cell came from another run."""
        self.secret = False
        self.carried = False
        self.awaits_declaration = False
        """Whether it has been carried over continue-as-new, and not declared again yet."""
        self.search_attribute: SearchAttributeKey[Any] | None = None
        self.changed: Notifier = WaitQueue()

    @property
    def payload(self) -> Payload:
        if self._join is not None and self._joined < len(self._appended):
            self._payload = self._join([self._payload, *self._appended[self._joined :]])
            self._joined = len(self._appended)
        return self._payload

    @property
    def shown(self) -> Payload:
        """What an onlooker may see of the value."""
        return _HIDDEN if self.secret else self.payload

    @property
    def version(self) -> str:
        """A tag that differs after every write, and from that of any cell which this one hides."""
        return f"{self._owner_path}@{self._writes}"

    def store(self, payload: Payload) -> None:
        self._payload, self.size = payload, payload.ByteSize()
        self._appended, self._joined = [], 0
        self._note_write()

    def for_next_run(self) -> Cell:
        copy = Cell(self._owner_path, self.payload, None)
        copy.carried = copy.awaits_declaration = True
        copy.secret = self.secret
        return copy

    def succeed(self, earlier: Cell) -> None:
        """Take the place of ``earlier``, which to its readers is one more write."""
        self._writes, self.changed = earlier._writes, earlier.changed
        self._note_write()

    def append(self, item: Payload, join: Join) -> None:
        self._appended.append(item)
        self._join = join
        self.size += len(item.data)
        self._note_write()

    def appended_since(self, version: str) -> list[Payload]:
        """Give the items that are new since ``version``, or none if more than that has changed."""
        path, _, writes = version.rpartition("@")
        if path != self._owner_path or not writes.isdecimal():
            return []
        new = self._writes - int(writes)
        return self._appended[-new:] if 0 < new <= len(self._appended) else []

    def _note_write(self) -> None:
        self._writes += 1
        self.changed.wake_all(None)


def carried_copies(cells: Mapping[str, Cell]) -> dict[str, Cell]:
    """Give the cells that cross continue-as-new, as the next run is to find them."""
    return {name: cell.for_next_run() for name, cell in cells.items() if cell.carried}
