"""One test's share of a server: its task queues, its workers, and the histories that it made."""

from __future__ import annotations

import asyncio
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, TypeVar

from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.client import Client, WorkflowHandle, WorkflowHistory
from temporalio.service import RPCError
from temporalio.worker import Worker
from temporalio.workflow import NondeterminismError

from temporal_threads import compat
from temporal_threads.client import events
from temporal_threads.client.events import RunKey
from temporal_threads.client.lookup import plain_client
from temporal_threads.client.replay import Divergence, Replay, ReplayFailed, has_progress
from temporal_threads.compat import task_logs
from temporal_threads.locks.api.mutex import Mutex
from temporal_threads.locks.protocol import Address
from temporal_threads.runtime.settings import Limits
from temporal_threads.runtime.tuning import Tuning
from temporal_threads.testing import cleanup
from temporal_threads.testing.holding import HeldLock
from temporal_threads.testing.ledger import Ledger, Setup
from temporal_threads.testing.watching import WatchingPlugin, replayer_options
from temporal_threads.worker.plugin import ThreadsPlugin

T = TypeVar("T")

_STALL_CHECK_SECONDS = 1.0
_NONDETERMINISM = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_NON_DETERMINISTIC_ERROR
_RAISED = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_WORKFLOW_WORKER_UNHANDLED_FAILURE


class WorkflowTaskFailed(AssertionError):
    """Workflow code raised a bug, which Temporal would retry for ever. It is the ``__cause__``."""


class Harness:
    """Made by ``Harness.connect``, or by the ``temporal`` fixture. Any event loop may use it."""

    def __init__(
        self, client: Client, plugin: ThreadsPlugin, task_queue: str, ledger: Ledger
    ) -> None:
        self.client = client
        self.plugin = plugin
        self.task_queue = task_queue
        """Unique to this test."""
        self.allow_task_failures = False
        """Whether ``result`` goes on waiting after a workflow task has failed."""
        self.replay_at_exit = True
        self.task_failures: list[BaseException] = []
        self._ledger = ledger
        self._known: dict[type, None] = {}
        self._failure_waiters: set[asyncio.Future[None]] = set()
        self._deadlocks = 0

    @classmethod
    @asynccontextmanager
    async def connect(
        cls,
        address: str,
        *,
        limits: Limits | None = None,
        tuning: Tuning | None = None,
        **client_options: Any,
    ) -> AsyncIterator[Self]:
        """Connect with the plugin. A block that ends well has every history replayed.

        Whatever still runs at the end is terminated, and the locks that it used start afresh.
        """
        task_queue = f"test-{uuid.uuid4().hex[:12]}"
        ledger = Ledger(task_queue, f"{task_queue}-locks")
        plugin = WatchingPlugin(
            ledger, lock_task_queue=f"{task_queue}-locks", limits=limits, tuning=tuning
        )
        others = list(client_options.pop("plugins", ()))
        if any(isinstance(other, ThreadsPlugin) for other in others):
            raise ValueError(
                "the harness adds its own ThreadsPlugin: leave it out, and pass limits="
            )
        client = await Client.connect(address, plugins=[plugin, *others], **client_options)
        harness = cls(client, plugin, task_queue, ledger)
        histories = None
        try:
            with task_logs.listening(
                ledger, lambda run: run["task_queue"] in ledger.task_queues, harness._hear
            ):
                yield harness
            histories = await harness._histories()
            if harness.replay_at_exit:
                await harness._replay(histories)
        finally:
            histories = await harness._histories() if histories is None else histories
            await cleanup.terminate(plain_client(client), histories)
            await cleanup.reset_locks(plain_client(client), histories, task_queue)

    def worker(
        self,
        workflows: Sequence[type] = (),
        activities: Sequence[Callable[..., Any]] = (),
        **options: Any,
    ) -> Worker:
        """A ``Worker`` on this test's task queue, to use with ``async with``."""
        options.setdefault("task_queue", self.task_queue)
        return Worker(self.client, workflows=workflows, activities=activities, **options)

    def know(self, *workflows: type) -> None:
        """Name workflows that other processes run, so that their histories can replay."""
        self._known.update(dict.fromkeys(workflows))

    async def start(self, run: Any, *args: Any, **options: Any) -> WorkflowHandle[Any, Any]:
        """``client.start_workflow`` with a new ID, on this test's task queue."""
        options.setdefault("id", f"{self.task_queue}-{uuid.uuid4().hex[:8]}")
        options.setdefault("task_queue", self.task_queue)
        handle: WorkflowHandle[Any, Any] = await self.client.start_workflow(
            run, args=args, **options
        )
        if handle.result_run_id:
            self._ledger.add((handle.id, handle.result_run_id))
        return handle

    async def result(self, handle: WorkflowHandle[Any, Any]) -> Any:
        """``handle.result()``, which raises ``WorkflowTaskFailed`` where that would hang."""
        return await self.unless_task_fails(handle.result())

    async def run(self, run: Any, *args: Any, **options: Any) -> Any:
        """``start``, then ``result``."""
        return await self.result(await self.start(run, *args, **options))

    @asynccontextmanager
    async def hold(self, namespace: str, resource: str) -> AsyncIterator[HeldLock]:
        """Hold ``Mutex(namespace)``'s lock on ``resource``, with no deadline. Needs no worker."""
        async with Mutex(namespace, client=self.client).lock(resource, None) as lease:
            yield HeldLock(self, Address("mutex", namespace, resource).lock_id, lease)

    async def unless_task_fails(self, awaitable: Awaitable[T]) -> T:
        """Await anything, but raise ``WorkflowTaskFailed`` if a task of this test fails first."""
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
        """Wait for a workflow task to fail, and give its exception."""
        heard: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._failure_waiters.add(heard)
        try:
            while not self.task_failures:
                await asyncio.wait([heard], timeout=_STALL_CHECK_SECONDS)
                while self._ledger.rebuilt and not self.task_failures:
                    # A test may stop the server on purpose.
                    with suppress(RPCError):
                        await self._look_for_unlogged_failure(self._ledger.rebuilt.pop())
            return self.task_failures[0]
        finally:
            self._failure_waiters.remove(heard)

    async def histories(self) -> list[WorkflowHistory]:
        """Of every run on this test's task queues so far, the locks' included, oldest first."""
        return list((await self._histories()).values())

    async def replay(self) -> None:
        """Raise ``ReplayFailed`` unless the code reproduces every history so far."""
        await self._replay(await self._histories())

    async def _histories(self) -> dict[RunKey, WorkflowHistory]:
        await self._ledger.add_listed(self.client, self.task_queue)
        return await self._ledger.histories(self.client)

    async def _replay(self, histories: Mapping[RunKey, WorkflowHistory]) -> None:
        groups: dict[Setup, list[WorkflowHistory]] = defaultdict(list)
        fallback = Setup("", replayer_options(self.client, {"workflows": list(self._known)}))
        locks = []
        for run, history in histories.items():
            if not has_progress(history):
                continue
            if setup := self._ledger.runs.get(run) or self._setup_for(history):
                groups[setup].append(history)
            elif events.start_of(history).task_queue.name == self.plugin.lock_task_queue:
                locks.append(history)
            else:
                groups[fallback].append(history)
        if locks:
            # They need no replayer of their own, unless a worker's extras would reach them.
            bare = (s for s in groups if not s.options["interceptors"] + s.options["plugins"][1:])
            setup = next(bare, None) or Setup("", {"workflows": [], "plugins": [self.plugin]})
            groups[setup] += locks
        found: list[Divergence] = []
        for setup, group in groups.items():
            # The sandbox imports each class's module to check it, which costs more than a replay.
            needed = {None, *map(events.workflow_type, group)}
            classes = [c for c in setup.options["workflows"] if compat.workflow_type(c) in needed]
            async with Replay.open(**{**setup.options, "workflows": classes}) as replay:
                found += filter(None, [await replay.divergence(history) for history in group])
        if found:
            raise ReplayFailed(found) from found[0].error

    def _setup_for(self, history: WorkflowHistory) -> Setup | None:
        """For a run that another process ran: the test's latest worker with the same type."""
        name = events.workflow_type(history)
        for setup in reversed(self._ledger.setups):
            if name in map(compat.workflow_type, setup.options["workflows"]):
                return setup
        return None

    async def _look_for_unlogged_failure(self, run: RunKey) -> None:
        """The core finds nondeterminism by itself, and tells only the server."""
        handle = self.client.get_workflow_handle(run[0], run_id=run[1])
        if (await handle.describe()).raw_description.pending_workflow_task.attempt < 2:
            return
        kinds = map(events.read, reversed((await handle.fetch_history()).events))
        failed = next((found for kind, found in kinds if kind == "workflow_task_failed"), None)
        if failed and failed.cause == _NONDETERMINISM:
            self._hear(NondeterminismError(failed.failure.message))
        elif failed and failed.cause == _RAISED and task_logs.muted():
            self._hear(await self.client.data_converter.decode_failure(failed.failure))

    def _hear(self, error: BaseException) -> None:
        if "[TMPRL1101]" in str(error):
            # A busy machine may trip the deadlock detector. Blocking code does so every time.
            self._deadlocks += 1
            if self._deadlocks < 3:
                return
        self.task_failures.append(error)
        for waiter in list(self._failure_waiters):
            with suppress(RuntimeError):
                waiter.get_loop().call_soon_threadsafe(waiter.cancel)
