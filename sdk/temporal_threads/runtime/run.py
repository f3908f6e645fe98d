"""The library's state for one workflow run."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar, cast

from temporalio import workflow
from temporalio.converter import (
    PayloadConverter,
    SerializationContext,
    WithSerializationContext,
    WorkflowSerializationContext,
)

from temporal_threads import compat
from temporal_threads.runtime.driver import Drivers
from temporal_threads.runtime.pauses import Pauses
from temporal_threads.runtime.place import outside_threads
from temporal_threads.runtime.settings import Settings

T = TypeVar("T")

_LOOP_ATTRIBUTE = "_temporal_threads_run"


class Run:
    """One workflow run on a worker that has the plugin.

    Every such run has one, but the library changes none of its commands until it is ``used``.
    Each feature keeps its own state in a *part*, which ``part`` makes on demand.
    """

    def __init__(self, settings: Settings, info: workflow.Info) -> None:
        """Must be called while the workflow's interceptors are being set up."""
        loop = compat.workflow_loop()
        assert loop is not None
        setattr(loop, _LOOP_ATTRIBUTE, self)
        self.loop = loop
        self.settings = settings
        self.info = info
        self.pauses = Pauses(loop)
        self.drivers = Drivers()
        self.used = False
        """Whether the workflow's code has called the library."""
        self.evicted = False
        """Whether the run is known to have left the worker's cache. ``alive`` finds out."""
        self.signals_received = 0
        self._on_first_use: list[Callable[[], object]] = []
        self._clock_watchers: list[Callable[[], None]] = []
        self._watched_time = 0
        self._parts: dict[object, Any] = {}

    def part(self, kind: Callable[[Run], T]) -> T:
        """Give this run's one instance of ``kind``, which is made as ``kind(run)`` if need be."""
        part: T | None = self._parts.get(kind)
        if part is None:
            part = self._parts[kind] = kind(self)
        return part

    def replace_part(self, kind: type[T], part: T) -> None:
        """Have ``part(kind)`` give this instance of a subclass."""
        self._parts[kind] = part

    def when_first_used(self, callback: Callable[[], object]) -> None:
        self._on_first_use.append(callback)

    def mark_used(self) -> None:
        """Note that the workflow's code has called the library."""
        # A query leaves no trace in the history, so it must not change what the run does next.
        if not self.used and not workflow.unsafe.is_read_only():
            self.used = True
            for callback in self._on_first_use:
                callback()

    def count_signal(self) -> None:
        self.signals_received += 1

    def spawn_system_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run the library's own work outside any thread, where no pause or lease affects it.

        A bug in it fails the workflow task, instead of being logged and lost.
        """
        with outside_threads():
            task = self.loop.create_task(work)
        task.add_done_callback(self._after_system_task)
        return task

    def _after_system_task(self, task: asyncio.Task[Any]) -> None:
        error = None if task.cancelled() else task.exception()
        if error and self.alive() and not workflow.is_failure_exception(error):
            compat.fail_workflow_task(error)

    def alive(self) -> bool:
        """Whether the run may send commands.

        It may not while it is being evicted from the cache, or collected as garbage. Both unwind
        its coroutines, but the workflow is not over, so clean-up code must then do nothing.
        """
        if self.evicted or compat.workflow_loop() is not self.loop:
            return False
        self.evicted = compat.evicting()
        return not self.evicted

    def unwind(self) -> None:
        """Close the run's coroutines. Call this outside any workflow, once the worker has stopped.

        A worker's shutdown evicts nothing. If the coroutines were left to the garbage collector,
        a ``finally`` block could run inside another workflow and send its commands there.
        """
        self.evicted = True
        for task in asyncio.all_tasks(self.loop):
            with suppress(BaseException):
                cast("Coroutine[Any, Any, Any]", task.get_coro()).close()

    def watch_clock(self, watcher: Callable[[], None]) -> None:
        """Call ``watcher`` whenever workflow time has moved, before any thread's code resumes."""
        self._clock_watchers.append(watcher)

    def unwatch_clock(self, watcher: Callable[[], None]) -> None:
        self._clock_watchers.remove(watcher)

    @property
    def checks_each_resume(self) -> bool:
        """Whether a deadline or a pause may keep a thread from simply going on when it is woken."""
        return bool(self._clock_watchers or self.pauses.count or self.pauses.resting)

    def check_clock(self) -> None:
        """Call the clock's watchers, if time has moved since they were last called."""
        if self._clock_watchers and (now := workflow.time_ns()) != self._watched_time:
            self._watched_time = now
            for watcher in tuple(self._clock_watchers):
                watcher()

    def converter(self, target: str | SerializationContext) -> PayloadConverter:
        """Give the user's payload converter, set up for a workflow ID or another context."""
        if isinstance(target, str):
            target = WorkflowSerializationContext(self.info.namespace, target)
        converter = workflow.payload_converter()
        if isinstance(converter, WithSerializationContext):
            return converter.with_context(target)
        return converter


def find_run() -> Run:
    """Give the run that the caller is in, without counting that as a use of the library."""
    loop = compat.workflow_loop()
    if loop is None:
        raise RuntimeError(
            "this part of temporal-threads works only in workflow code: "
            "call it from a workflow's __init__, run method, handlers or threads"
        )
    run: Run | None = getattr(loop, _LOOP_ATTRIBUTE, None)
    if run is None:
        raise RuntimeError(
            "temporal-threads needs its plugin: "
            "pass plugins=[ThreadsPlugin()] to Client.connect() or Replayer()"
        )
    return run


def current_run() -> Run:
    """Give the run that the caller is in, which from now on counts as using the library."""
    run = find_run()
    run.mark_used()
    return run
