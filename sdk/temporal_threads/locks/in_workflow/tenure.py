"""Which asyncio tasks were begun under a lease.

A scope knows its threads, but nobody owns a bare task, and it can outlive the lease that it was
created under. So from a run's first lease on, each new task's creator is noted. None of this sends
a command or wakes a task.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from temporal_threads.compat.tasks import on_task_created
from temporal_threads.errors import LockLostError
from temporal_threads.runtime.place import current_place
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import AnyThread, scope_of_caller

Task = asyncio.Task[Any]


class _Origin(NamedTuple):
    """Where a task came from."""

    number: int
    """Tasks are numbered in the order of their creation."""
    creator: Task
    thread: AnyThread
    """The thread that the creator was in."""


class TaskOrigins:
    """The origins of one run's tasks, and the ended tenures that some of them were begun under.

    An entry goes only when nothing can ask for it, so no answer depends on garbage collection.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._watching = False
        self._origins: WeakKeyDictionary[Task, _Origin] = WeakKeyDictionary()
        self._latest_created: WeakKeyDictionary[Task, int] = WeakKeyDictionary()
        self._ended: dict[Task, list[Tenure]] = {}
        """For each holder, the tenures in which it created tasks, in the order of their ends."""
        self.count = 0

    def watch(self) -> None:
        if not self._watching:
            self._watching = True
            on_task_created(self._run.loop, self._note)

    def _note(self, task: Task) -> None:
        if current_place() is not None and (creator := asyncio.current_task(self._run.loop)):
            self.count += 1
            self._origins[task] = _Origin(self.count, creator, scope_of_caller(self._run).thread)
            self._latest_created[creator] = self.count

    def knows(self, task: Task) -> bool:
        return task in self._origins

    def creator_of(self, task: Task) -> Task:
        """Give the task that created ``task``, or ``task`` itself if that is not known."""
        return self._origins[task].creator if self.knows(task) else task

    def has_created(self, creator: Task, *, after: int) -> bool:
        return self._latest_created.get(creator, 0) > after

    def creators(self, *, after: int) -> list[Task]:
        return [task for task, latest in self._latest_created.items() if latest > after]

    def ancestry(self, task: Task, thread: AnyThread) -> Iterator[_Origin]:
        """Give the origin of ``task``, which is in ``thread``, then its creator's, and so on."""
        while origin := self._origins.get(task):
            # Setting a signal's handler starts it for each buffered signal, but does not cause it.
            if origin.thread is not thread and _handler_of(origin.thread) != _handler_of(thread):
                return
            yield origin
            task = origin.creator

    def note_ended(self, tenure: Tenure, holder: Task) -> None:
        self._ended.setdefault(holder, []).append(tenure)

    def outlived_by_caller(self) -> Iterator[Tenure]:
        """Give the ended tenures that the current task was begun under."""
        if not self._ended or (task := asyncio.current_task()) is None:
            return
        thread = scope_of_caller(self._run).thread
        for origin in self.ancestry(task, thread):
            for tenure in reversed(self._ended.get(origin.creator, ())):
                if tenure.ended < origin.number:
                    break
                if tenure.includes(task, thread):
                    yield tenure


class Tenure:
    """The time from a lease's grant to its release, and the tasks that were begun in it.

    Its *holders* are the task that took the lease, and any that it was handed to. A task is begun
    under the lease if a holder created it in that time, or if its creator was begun under it.
    Once a handler has left the lease to the run, any task of the run counts as such a creator.
    """

    def __init__(self, run: Run, locked_id: str, error: Callable[[], LockLostError]) -> None:
        """Call this in the task that takes the lease."""
        self._run = run
        self._origins = run.part(TaskOrigins)
        self._origins.watch()
        self.locked_id = locked_id
        self.error = error
        """Makes the error for a task that starts work after the tenure has ended."""
        self.taker = current_task()
        self._holders = {self.taker}
        self._releasers: set[Task] = set()
        self._began = self._origins.count
        self.ended = math.inf
        self._run_owns_until: float = 0
        """The last task that can be under the lease because the run owns it."""
        self._handed_on_by: set[Task] = set()

    @property
    def has_tasks(self) -> bool:
        """Whether any task was begun under it."""
        return bool(self._creators())

    def includes(self, task: Task, thread: AnyThread, *, by_holder: bool = False) -> bool:
        """Whether ``task``, which is in ``thread``, was begun under the lease.

        With ``by_holder``, it is not enough that the run owned the lease at the time.
        """
        if task in self._releasers:
            return False
        first = None
        for origin in self._origins.ancestry(task, thread):
            if origin.number > self.ended and origin.creator in self._releasers:
                return False
            if origin.creator in self._holders and self._began < origin.number <= self.ended:
                return True
            if origin.number > self._began:
                first = origin
        if by_holder or first is None or first.creator in self._handed_on_by:
            return False
        return first.number <= min(self._run_owns_until, self.ended)

    def covers_caller(self) -> bool:
        """Whether the current task may be using the lease. Any may, once it has been handed on."""
        task = current_task()
        if self.taker.done() or self._run_owns_until == math.inf or task in self._holders:
            return True
        return self.includes(task, scope_of_caller(self._run).thread)

    def hand_to(self, task: Task) -> None:
        """Make ``task`` a holder, as it enters the lease's block or unlocks it.

        If it was itself begun under the lease, it takes over. Its creator may be passing a lease
        to each of many tasks, and then the others have nothing to do with this one.
        """
        thread = scope_of_caller(self._run).thread
        if self.includes(task, thread):
            self._holders.clear()
            self._handed_on_by.update(each.creator for each in self._origins.ancestry(task, thread))
        self._holders.add(task)

    def pass_to_run(self) -> None:
        """Note that the run owns the lease, so that whatever it begins is under it."""
        self._run_owns_until = math.inf

    def pass_to_block(self) -> None:
        """Note that the current task enters the lease's block, which takes it from the run."""
        self.hand_to(current_task())
        self._run_owns_until = min(self._run_owns_until, self._origins.count)

    def note_used_from_outside(self, owner: AnyThread) -> None:
        """Make the task of ``owner`` a holder, if a handler ends a lease that was left to it.

        A bare task that returns leaves no sign of whom it gave the lease to. Within ``owner``, it
        is taken to be whoever unlocks it. A handler's unlock says nothing of that.
        """
        handler = _handler_of(scope_of_caller(self._run).thread)
        if (
            self.taker.done()
            and not self._run_owns_until
            and handler not in (None, _handler_of(owner))
        ):
            self._holders.add(owner.driver.task)

    def note_releaser(self, task: Task) -> None:
        """Note that ``task`` knows of the release, so what it does afterwards is not under it.

        The same goes for the tasks that led to it.
        """
        self._releasers.add(task)
        for origin in self._origins.ancestry(task, scope_of_caller(self._run).thread):
            if origin.number > self._began:
                self._releasers.add(origin.creator)

    def end(self) -> None:
        if self.ended == math.inf:
            self.ended = self._origins.count
            for creator in self._creators():
                self._origins.note_ended(self, creator)

    def _creators(self) -> list[Task]:
        """Give the tasks that may have created one under the lease."""
        if self._run_owns_until:
            return self._origins.creators(after=self._began)
        return [
            each for each in self._holders if self._origins.has_created(each, after=self._began)
        ]


def current_task() -> Task:
    task = asyncio.current_task()
    assert task is not None
    return task


def _handler_of(thread: AnyThread) -> AnyThread | None:
    return next((each for each in thread.lineage() if each.is_handler), None)
