"""The object through which a test makes workers and runs workflows."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, Self, TypeVar

from temporalio.client import Client, WorkflowHandle, WorkflowHistory
from temporalio.worker import Worker

from temporal_threads.client.events import RunKey
from temporal_threads.client.lookup import plain_client
from temporal_threads.client.server_kind import is_time_skipping_server
from temporal_threads.locks.api.mutex import Mutex
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.status.query import query_state
from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.runtime.settings import Limits
from temporal_threads.runtime.tuning import Tuning
from temporal_threads.testing import cleanup
from temporal_threads.testing.clock import SkippingClock
from temporal_threads.testing.holding import HeldLock
from temporal_threads.testing.recording_plugin import RecordingPlugin
from temporal_threads.testing.replay_check import check_replay
from temporal_threads.testing.run_registry import RunRegistry
from temporal_threads.testing.skipping_client import SkippingHandle, with_skipping
from temporal_threads.testing.task_failures import TaskFailureMonitor, WorkflowTaskFailed
from temporal_threads.worker.plugin import ThreadsPlugin

T = TypeVar("T")

# The time-skipping server ends any workflow after ten years.
_ENDLESS_PATIENCE = timedelta(days=20 * 365)


class Harness:
    """One test's use of a Temporal server: a client, task queues of its own, and their runs.

    Get one from the ``temporal`` fixture or, without pytest, from
    ``async with Harness.connect(address) as temporal``. It raises where a failed workflow task
    would hang the test, and replays every history when the test ends. It may be used from any
    event loop.
    """

    def __init__(
        self,
        client: Client,
        plugin: ThreadsPlugin,
        task_queue: str,
        registry: RunRegistry,
        clock: SkippingClock | None = None,
    ) -> None:
        self.client = client
        """A client that has the plugin. The runs of any worker made with it are replayed."""
        self.plugin = plugin
        """The client's plugin. A worker in another process needs its ``lock_task_queue``."""
        self.task_queue = task_queue
        """The default task queue, whose name is unique to this test."""
        self.allow_task_failures = False
        """Set this to True to go on waiting after a workflow task has failed."""
        self.replay_at_exit = True
        """Set this to False to skip the replay of every history when the test ends."""
        self._registry = registry
        self._clock = clock
        self._monitor = TaskFailureMonitor(client, registry)
        self._other_workflows: dict[type, None] = {}
        self.task_failures = self._monitor.failures
        """The exceptions that have failed this test's workflow tasks, oldest first."""

    @classmethod
    @asynccontextmanager
    async def connect(
        cls,
        address: str,
        *,
        time_skipping: bool = False,
        limits: Limits | None = None,
        tuning: Tuning | None = None,
        **client_options: Any,
    ) -> AsyncIterator[Self]:
        """Connect a client that has the plugin, and give a harness for an ``async with`` block.

        If the block ends without an exception, every history is replayed. However it ends, the
        workflows that the test started are terminated, with their children and later runs. Each
        lock that they used is emptied, unless another running workflow has used it too.

        Args:
            address: The server's ``host:port``.
            time_skipping: Whether to skip time. ``address`` must then be that of a
                ``TimeSkippingServer`` that nobody else uses.
            limits: The server's limits, for the plugin.
            tuning: For the library's own tests. Leave it out.
            **client_options: Passed to ``Client.connect``.

        Raises:
            ValueError: ``plugins`` has a ``ThreadsPlugin``, or the server cannot skip time.
            ReplayFailed: At the end of the block, a history does not replay.
        """
        task_queue = f"test-{uuid.uuid4().hex[:12]}"
        lock_task_queue = f"{task_queue}-locks"
        registry = RunRegistry(task_queue, lock_task_queue)
        plugin = RecordingPlugin(
            registry, lock_task_queue=lock_task_queue, limits=limits, tuning=tuning
        )
        others = list(client_options.pop("plugins", ()))
        if any(isinstance(other, ThreadsPlugin) for other in others):
            raise ValueError(
                "the harness adds its own ThreadsPlugin: leave it out, and pass limits="
            )
        client = await Client.connect(address, plugins=[plugin, *others], **client_options)
        clock = None
        if time_skipping:
            if not await is_time_skipping_server(client):
                raise ValueError(
                    f"the server at {address} cannot skip time: start a TimeSkippingServer"
                )
            clock = SkippingClock(plain_client(client))
            client = with_skipping(client, clock)
        harness = cls(client, plugin, task_queue, registry, clock)
        histories = None
        try:
            with harness._monitor.listening():
                yield harness
            histories = await harness._histories()
            if harness.replay_at_exit:
                await harness._replay(histories)
        finally:
            if clock is not None:
                clock.close()
            histories = await harness._histories() if histories is None else histories
            await cleanup.clean_up(plain_client(client), histories, task_queue)

    def worker(
        self,
        workflows: Sequence[type] = (),
        activities: Sequence[Callable[..., Any]] = (),
        **options: Any,
    ) -> Worker:
        """Make a ``Worker`` on this test's task queue. Run it with ``async with``.

        ``options`` go to ``Worker``. Sync activities need an ``activity_executor`` among them.
        """
        options.setdefault("task_queue", self.task_queue)
        return Worker(self.client, workflows=workflows, activities=activities, **options)

    def know(self, *workflows: type) -> None:
        """Name the workflows that other processes run, so that their histories can be replayed."""
        self._other_workflows.update(dict.fromkeys(workflows))

    async def start(self, run: Any, *args: Any, **options: Any) -> WorkflowHandle[Any, Any]:
        """Start the workflow whose run method is ``run`` with ``args``, and return its handle.

        ``options`` go to ``Client.start_workflow``. By default the workflow gets a new ID and this
        test's task queue.
        """
        options.setdefault("id", f"{self.task_queue}-{uuid.uuid4().hex[:8]}")
        options.setdefault("task_queue", self.task_queue)
        handle: WorkflowHandle[Any, Any] = await self.client.start_workflow(
            run, args=args, **options
        )
        if handle.result_run_id:
            self._registry.add_run((handle.id, handle.result_run_id))
        return handle

    async def result(self, handle: WorkflowHandle[Any, Any]) -> Any:
        """Wait for a workflow's result, as ``handle.result()`` does.

        In a test that skips time, the clock moves on until the workflow closes. Other workflows
        may see it overshoot, by up to an eighth of the wait.

        Raises:
            WorkflowTaskFailed: A workflow task of this test has failed, and
                ``allow_task_failures`` is off.
        """
        if self._clock is None or isinstance(handle, SkippingHandle):
            return await self.unless_task_fails(handle.result())
        return await self.unless_task_fails(self._clock.skip_until_closed(handle.id, handle.result))

    async def run(self, run: Any, *args: Any, **options: Any) -> Any:
        """Start a workflow with ``start``, and return its ``result``."""
        return await self.result(await self.start(run, *args, **options))

    async def skip(self, duration: Duration) -> None:
        """Move the clock on by ``duration``, and return when no work is under way.

        Timers fire in order on the way, and the work that each begins is done before the next
        fires. If an activity or a workflow task holds the clock for 5 s, the log says which.

        Raises:
            RuntimeError: The test runs in real time, or code outside a workflow holds or awaits a
                lock other than through ``hold``.
            WorkflowTaskFailed: A workflow task of this test has failed.
        """
        if self._clock is None:
            raise RuntimeError(
                "this test runs in real time: mark it with "
                "@pytest.mark.temporal(time_skipping=True), or pass that to Harness.connect"
            )
        length = timedelta(seconds=seconds(duration, "duration"))
        await self.unless_task_fails(self._clock.skip(length))

    async def now(self) -> datetime:
        """Return the time in UTC, including any that has been skipped."""
        return datetime.now(UTC) if self._clock is None else await self._clock.now()

    @asynccontextmanager
    async def hold(self, namespace: str, resource: str) -> AsyncIterator[HeldLock]:
        """Hold the lock of ``Mutex(namespace)`` on ``resource`` during an ``async with`` block.

        The lease has no deadline, and the test needs no worker for it. Time can be skipped while
        it is held.
        """
        mutex = Mutex(namespace, client=self.client)
        lock_id = Address("mutex", namespace, resource).lock_id
        patience = None if self._clock is None else _ENDLESS_PATIENCE
        async with (
            mutex.lock(resource, None, patience=patience) as lease,
            AsyncExitStack() as stack,
        ):
            if self._clock is not None:
                state = await query_state(plain_client(self.client), lock_id)
                assert state is not None
                proxy_id = state.holders[0].workflow_id
                await stack.enter_async_context(self._clock.skipping_past(proxy_id))
            yield HeldLock(self, lock_id, lease)

    async def unless_task_fails(self, awaitable: Awaitable[T]) -> T:
        """Await anything, such as an update or a query, and return its result.

        Raises:
            WorkflowTaskFailed: A workflow task of this test has failed, and
                ``allow_task_failures`` is off.
        """
        if self.allow_task_failures:
            return await awaitable
        waiting = asyncio.ensure_future(awaitable)
        failed = asyncio.ensure_future(self.task_failure())
        try:
            await asyncio.wait([waiting, failed], return_when=asyncio.FIRST_COMPLETED)
            if self.task_failures or not waiting.done():
                error = self.task_failures[0] if self.task_failures else failed.result()
                raise WorkflowTaskFailed(repr(error)) from error
            return waiting.result()
        finally:
            waiting.cancel()
            failed.cancel()

    async def task_failure(self) -> BaseException:
        """Wait until a workflow task of this test has failed, and return its exception."""
        return await self._monitor.first()

    async def histories(self) -> list[WorkflowHistory]:
        """Fetch the history of every run of this test so far, locks included, oldest first."""
        return list((await self._histories()).values())

    async def replay(self) -> None:
        """Replay every history so far, including those of the library's own workflows.

        Each run is replayed with the classes, interceptors and plugins of the worker that last
        ran it. If that worker is in another process, name its workflows with ``know``.

        Raises:
            ReplayFailed: The code does not reproduce a history.
        """
        await self._replay(await self._histories())

    async def _histories(self) -> dict[RunKey, WorkflowHistory]:
        if self._clock is not None:
            await self._registry.add_all(self.client)
        elif not await is_time_skipping_server(self.client):
            await self._registry.add_listed(self.client, self.task_queue)
        return await self._registry.histories(self.client)

    async def _replay(self, histories: Mapping[RunKey, WorkflowHistory]) -> None:
        await check_replay(
            histories,
            client=self.client,
            plugin=self.plugin,
            registry=self._registry,
            other_workflows=list(self._other_workflows),
        )


async def recorded_histories(harness: Harness) -> dict[RunKey, WorkflowHistory]:
    """Fetch the histories of the runs that a harness has recorded, without listing workflows.

    This is for ``explore``, which polls it and could not afford a visibility query each time. It
    is not a method because it is not for tests to call.
    """
    return await harness._registry.histories(harness.client)
