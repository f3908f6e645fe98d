"""The library's state for one workflow run."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from temporalio import workflow
from temporalio.converter import (
    PayloadConverter,
    SerializationContext,
    WithSerializationContext,
    WorkflowSerializationContext,
)

from temporal_threads import compat
from temporal_threads.runtime.observer import Observer
from temporal_threads.runtime.settings import Settings
from temporal_threads.runtime.waker import WAKE_SIGNAL

if TYPE_CHECKING:
    from temporal_threads.runtime.driver import TaskDriver

P = TypeVar("P")

_LOOP_ATTRIBUTE = "_temporal_threads_run"


class Place(Protocol):
    """Where in the thread tree some code runs."""

    @property
    def paused(self) -> bool: ...

    def occupy(self) -> None:
        """Note that the code here uses the library, which makes a handler a thread."""

    def cancel_landed(self) -> None:
        """Note that the code here has just been given a cancel, and had none before."""


class _Nowhere:
    paused = False

    def occupy(self) -> None:
        pass

    def cancel_landed(self) -> None:
        pass


NOWHERE: Place = _Nowhere()
"""The place of the library's own chores, of queries and of a workflow's ``__init__``."""

PLACE: ContextVar[Place] = ContextVar("temporal_threads_place", default=NOWHERE)


class Run:
    """Made for every workflow on a worker with the plugin; inert until ``used``."""

    loop: asyncio.AbstractEventLoop
    """Set by ``attach``, as the workflow's loop does not exist yet when a Run is made."""

    def __init__(self, settings: Settings, info: workflow.Info) -> None:
        self.settings = settings
        self.info = info
        self.used = False
        self.dead = False
        self.signals_received = 0
        self.running: TaskDriver | None = None
        """The driven strand whose code is running now."""
        self.strands: dict[asyncio.Task[Any], TaskDriver] = {}
        self.watchers: list[Callable[[], None]] = []
        """Called once time has moved, before any driven code resumes."""
        self.pauses = 0
        self.observer = Observer()
        self._time = 0
        self._gates: list[asyncio.Future[None]] = []
        self._parts: dict[object, Any] = {}

    def attach(self) -> None:
        self.loop = asyncio.get_running_loop()
        setattr(self.loop, _LOOP_ATTRIBUTE, self)

    def part(self, kind: Callable[[Run], P]) -> P:
        """This run's one instance of ``kind``, made on first use."""
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        return cast(P, self._parts[kind])

    def replace_part(self, kind: type[P], part: P) -> None:
        """Have ``part(kind)`` give this instance of a subclass."""
        self._parts[kind] = part

    def spawn_system_task(self, work: Coroutine[Any, Any, P]) -> asyncio.Task[P]:
        """Run the library's own work outside any thread, where no pause or lease touches it."""
        context = copy_context()
        context.run(PLACE.set, NOWHERE)
        task = self.loop.create_task(work, context=context)
        task.add_done_callback(self._after_system_task)
        return task

    def _after_system_task(self, task: asyncio.Task[Any]) -> None:
        error = None if task.cancelled() else task.exception()
        if error and self.alive() and not workflow.is_failure_exception(error):
            compat.fail_workflow_task(error)

    def alive(self) -> bool:
        """False while the run is evicted or collected, when clean-up must send nothing."""
        if self.dead or not workflow.in_workflow() or asyncio.get_running_loop() is not self.loop:
            return False
        self.dead = compat.evicting()
        return not self.dead

    def unwind(self) -> None:
        """Unwind the run's coroutines, from outside any workflow.

        A worker's shutdown evicts nothing. Left to the garbage collector, a ``finally`` could
        run inside another workflow and send its commands there.
        """
        self.dead = True
        for task in asyncio.all_tasks(self.loop):
            with suppress(BaseException):
                cast(Any, task.get_coro()).close()

    def tick(self) -> None:
        now = workflow.time_ns()
        if now != self._time:
            self._time = now
            for watcher in tuple(self.watchers):
                watcher()

    def gate(self) -> asyncio.Future[None]:
        """A future that resolves when some pause may have ended."""
        gate = self.loop.create_future()
        self._gates.append(gate)
        return gate

    def open_gates(self) -> None:
        gates, self._gates = self._gates, []
        for gate in gates:
            if not gate.done():
                gate.set_result(None)

    def converter(self, target: str | SerializationContext) -> PayloadConverter:
        """The user's payload converter, as temporalio would set it up for a workflow ID."""
        if isinstance(target, str):
            target = WorkflowSerializationContext(self.info.namespace, target)
        converter = workflow.payload_converter()
        if isinstance(converter, WithSerializationContext):
            return converter.with_context(target)
        return converter


def find_run() -> Run:
    if not workflow.in_workflow():
        raise RuntimeError(
            "this part of temporal-threads works only in workflow code: "
            "call it from a workflow's __init__, run method, handlers or threads"
        )
    run: Run | None = getattr(asyncio.get_running_loop(), _LOOP_ATTRIBUTE, None)
    if run is None:
        # A workflow's __init__ runs before any interceptor can see the loop.
        run = getattr(workflow.get_signal_handler(WAKE_SIGNAL), "run", None)
        if run is None:
            raise RuntimeError(
                "temporal-threads needs its plugin: "
                "pass plugins=[ThreadsPlugin()] to Client.connect() or Replayer()"
            )
        run.attach()
    return run


def current_run() -> Run:
    """The run that the caller is in, which from now on counts as using the library."""
    run = find_run()
    # A query leaves no trace in history, so it must not change what the run does next.
    if not run.used and not workflow.unsafe.is_read_only():
        run.used = True
        run.settings.runs.add(run)
        run.observer.first_use()
    return run
