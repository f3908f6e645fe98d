"""Starting and stopping the child-workflow threads of a fan-out's workflow."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import cast

from temporalio.common import RawValue

from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.runtime.waiting import resolve, wait_ignoring_cancel
from temporal_threads.threads.child.placement import ChildWorkflow
from temporal_threads.threads.spawn import spawn
from temporal_threads.threads.tree import ThreadNode


class RunningChildren:
    """The threads that this run has started, and that have not ended: items and later leaders."""

    def __init__(self, events: EventQueue) -> None:
        self._events = events
        # This is a dict and not a set, so that threads are cancelled in a deterministic order.
        self._threads: dict[ThreadNode[RawValue], None] = {}
        self.any_started = False

    @property
    def count(self) -> int:
        return len(self._threads)

    def start(
        self,
        fn: Callable[..., Awaitable[RawValue]],
        args: Sequence[RawValue],
        name: str,
        placement: ChildWorkflow,
        on_end: Callable[[RawValue | BaseException], None],
    ) -> None:
        """Spawn a thread. The coordinator's loop will call ``on_end`` with its result or error."""
        thread = cast("ThreadNode[RawValue]", spawn(fn, *args, name=name, placement=placement))

        def ended() -> None:
            del self._threads[thread]
            thread.mark_waited_for()
            self._events.post(partial(on_end, thread.error or thread.result))

        thread.when_ended(ended)
        self._threads[thread] = None
        self.any_started = True

    def cancel(self) -> None:
        for thread in list(self._threads):
            thread.cancel()

    async def wait(self) -> None:
        """Wait for every thread to end, even if this task is cancelled."""
        while self._threads:
            thread = next(iter(self._threads))
            ended = thread.run.loop.create_future()
            thread.when_ended(partial(resolve, ended))
            await wait_ignoring_cancel(thread.run, ended)
