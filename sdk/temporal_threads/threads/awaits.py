"""Which tasks of a workflow await which, including through its threads and scopes."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from types import FrameType

from temporal_threads.compat.awaits import Awaited, AwaitGraph, Future, Task
from temporal_threads.runtime.run import Run
from temporal_threads.threads.block import _TimedBlock
from temporal_threads.threads.scope import Scope
from temporal_threads.threads.tree import AnyThread, LocalTree, ThreadNode, ThreadScope
from temporal_threads.threads.waits import wait_all, wait_any, wait_first


def tasks_of(threads: Iterable[AnyThread]) -> list[Task]:
    """Give the tasks of those of ``threads`` that have begun and not ended."""
    return [each.driver.task for each in threads if each.driver.coroutine is not None]


class ThreadAwaits(AwaitGraph):
    """The waits of one run's tasks. A wait for a thread counts as one for that thread's task."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.loop)
        top = run.part(LocalTree).top
        self._threads: dict[Future, AnyThread] = {
            task: thread for thread in (top, *top.descendants()) for task in tasks_of([thread])
        }

    def _coroutine_of(self, task: Task) -> object:
        thread = self._threads.get(task)
        return task.get_coro() if thread is None else thread.driver.coroutine

    def _read(self, future: Future) -> Awaited:
        awaited, thread = super()._read(future), self._threads.get(future)
        if thread is None or not thread.run.pauses.count:
            return awaited
        handlers = (each.interrupter for each in thread.lineage() if each.interrupter)
        pausing = tasks_of(each for each in handlers if thread.paused_until_end_of(each))
        return Awaited([*awaited.needed, *pausing], awaited.raced)

    def _wait_in(self, frame: FrameType) -> Awaited | None:
        code = frame.f_code
        if code is ThreadNode.join.__code__:
            return Awaited(tasks_of([frame.f_locals["self"]]))
        if code is wait_all.__code__:
            return Awaited(tasks_of(frame.f_locals["nodes"]))
        if code is wait_first.__code__ or code is wait_any.__code__:
            return Awaited.first_of(tasks_of(frame.f_locals["nodes"]))
        if code is Scope._drain.__code__:
            scope: ThreadScope = frame.f_locals["self"]
            if scope._members and not scope._members_changed.done():  # type: ignore[union-attr]
                # A background thread is waited for only once it has been cancelled.
                all_count = scope._cancelling_background
                return Awaited(tasks_of(m for m in scope._members if all_count or not m.background))
        return super()._wait_in(frame)

    def _cancelled_by(self, timer_owner: object) -> Iterable[Future]:
        if not isinstance(timer_owner, _TimedBlock) or timer_owner._block is None:
            return super()._cancelled_by(timer_owner)
        return [timer_owner._block.scope.driver.task]

    def _with_dependants(self, cancelled: Collection[Future]) -> Iterable[Future]:
        threads = [self._threads[each] for each in cancelled if each in self._threads]
        return [*cancelled, *tasks_of(_with_descendants(threads))]


def _with_descendants(threads: Iterable[AnyThread]) -> list[AnyThread]:
    return [each for thread in threads for each in (thread, *thread.descendants())]
