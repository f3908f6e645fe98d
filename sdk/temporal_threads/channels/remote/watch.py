"""Noticing that a select has to take back what it has asked of the parent."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from temporal_threads.channels.cases import is_ready, queue_in, spot_for
from temporal_threads.channels.channel import Sending
from temporal_threads.channels.queue import Watcher
from temporal_threads.runtime.place import current_place
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import Notifier, WaitQueue, park
from temporal_threads.threads.tree import LocalTree


class Watch:
    """Looks at the cases of a select that are in this run, and takes nothing from them."""

    def __init__(self, run: Run, cases: Sequence[Any], withdraw: Callable[[], None]) -> None:
        self._run = run
        self._cases = cases
        self._withdraw = withdraw
        self._place = current_place()
        self._looking_soon = False
        self._undo = ExitStack()
        self.ended: Notifier = WaitQueue()
        self.was_paused = False
        for case in cases:
            if (queue := queue_in(case)) is not None:
                key = self, isinstance(case, Sending)
                queue.watchers[key] = None
                self._undo.callback(queue.watchers.pop, key, None)
        if any(case is not None and queue_in(case) is None for case in cases):
            self._undo.callback(run.spawn_system_task(self._withdraw_at_first_end()).cancel)

    def look_soon(self) -> None:
        if not self._looking_soon:
            self._looking_soon = True
            self._run.loop.call_soon(self._look)

    def stop_if_paused(self) -> None:
        """A paused thread is handed no value, and cannot meet a partner."""
        if self._run.pauses.holds(self._place):
            self.was_paused = True
            self._withdraw()
            self.stop()

    def stop(self) -> None:
        if self._run.alive():
            self._undo.close()
            self.ended.wake_all(None)

    def _look(self) -> None:
        self._looking_soon = False
        if any(map(is_ready, self._cases)):
            self._withdraw()

    async def _withdraw_at_first_end(self) -> None:
        ends = [case for case in self._cases if case is not None and queue_in(case) is None]
        if not any(case.done() for case in ends):
            with ExitStack() as stack:
                await park(self._run, [spot_for(0, case, stack) for case in ends])
        self._withdraw()


class Watches:
    """The watches of one run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._ending_at_pause: dict[Watch, None] = {}
        run.part(LocalTree).when_pauses_change(self._stop_the_paused)

    @contextmanager
    def watching(
        self, cases: Sequence[Any], withdraw: Callable[[], None], *, ends_at_pause: bool
    ) -> Iterator[Watch]:
        """Call ``withdraw`` if one of ``cases`` becomes ready during the block."""
        watch = Watch(self._run, cases, withdraw)
        if ends_at_pause:
            self._ending_at_pause[watch] = None
        try:
            yield watch
        finally:
            self._ending_at_pause.pop(watch, None)
            watch.stop()

    def _stop_the_paused(self) -> None:
        for watch in self._ending_at_pause:
            watch.stop_if_paused()


def partners_of(cases: Sequence[Any]) -> list[Watcher]:
    """Give the watches that would take the other side of one of ``cases``."""
    return [
        watcher
        for case in cases
        if (queue := queue_in(case)) is not None
        for watcher, sends in queue.watchers
        if sends != isinstance(case, Sending)
    ]
