"""Signals that wait, in order, for a channel or for handlers. Page workflows may keep some."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from temporal_threads.proto.threads_pb2 import BacklogSegment, CarriedSignal


class SignalBacklog:
    """A queue of signals, made of segments. Each has its signals at hand, or names a page of them.

    Only the segments ahead of the first page are *ready*. A page is fetched when the reader has
    caught up with it, so a run's history takes only as much of a backlog as the run uses.
    """

    def __init__(self, segments: Iterable[BacklogSegment] = ()) -> None:
        self.segments = deque(segments)
        self._on_page: Callable[[], None] = lambda: None

    def __bool__(self) -> bool:
        return bool(self.segments)

    def when_page_arrives(self, callback: Callable[[], None]) -> None:
        self._on_page = callback

    def append(self, signal: CarriedSignal) -> None:
        if not self.segments or self.segments[-1].page_id:
            self.segments.append(BacklogSegment())
        self.segments[-1].signals.append(signal)

    def put_back(self, signals: Sequence[CarriedSignal]) -> None:
        """Return signals that were taken and not used to the front."""
        if signals:
            self.segments.appendleft(BacklogSegment(signals=signals))

    def take_ready(self) -> list[CarriedSignal]:
        ready: list[CarriedSignal] = []
        while self.segments and not self.segments[0].page_id:
            ready += self.segments.popleft().signals
        return ready

    def signals_at_hand(self) -> list[CarriedSignal]:
        """Give all the signals that are not in pages, and leave them in the backlog."""
        return [signal for segment in self.segments for signal in segment.signals]

    def page_ids(self) -> list[str]:
        return [segment.page_id for segment in self.segments if segment.page_id]

    def page_to_fetch(self) -> str | None:
        """Give the page at the front, unless it has been given before."""
        front = self.segments[0] if self.segments else BacklogSegment()
        if not front.page_id or front.requested:
            return None
        front.requested = True
        return front.page_id

    def fill_page(self, page_id: str, signals: Iterable[CarriedSignal]) -> None:
        """Put ``signals`` in the place of that page, if it is one of this backlog's."""
        for segment in self.segments:
            if segment.page_id == page_id:
                segment.Clear()
                segment.signals.extend(signals)
                self._on_page()
                return

    def move_to_pages(
        self, page_bytes: int, new_id: Callable[[], str]
    ) -> dict[str, list[CarriedSignal]]:
        """Replace the signals at hand with pages, and give what each new page has to keep."""
        pages: dict[str, list[CarriedSignal]] = {}
        segments, self.segments = self.segments, deque()
        for segment in segments:
            if segment.page_id:
                self.segments.append(segment)
            room = 0
            for signal in segment.signals:
                if signal.ByteSize() > room:
                    page_id, room = new_id(), page_bytes
                    self.segments.append(BacklogSegment(page_id=page_id))
                    pages[page_id] = []
                pages[page_id].append(signal)
                room -= signal.ByteSize()
        return pages
