"""Helpers with which a test observes and steers its workflows.

The sandbox passes this module through.
"""

import asyncio
import inspect
import types
import uuid
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.api.update.v1 import UpdateRef
from temporalio.api.workflowservice.v1 import PollWorkflowExecutionUpdateRequest
from temporalio.client import WorkflowFailureError
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from temporal_threads import ChildWorkflow, Mutex

MINUTE = timedelta(minutes=1)
ONCE = RetryPolicy(maximum_attempts=1)
SLOWNESS = 1
"""The factor of ``stretched``. The production profile raises it."""

_RESTRICTIONS = SandboxRestrictions.default.with_passthrough_modules(
    "pytest", "_pytest", "hypothesis", "pydantic_core", "tests.support"
)
RUNNER = SandboxedWorkflowRunner(restrictions=_RESTRICTIONS)
LIGHT_RUNNER = SandboxedWorkflowRunner(restrictions=_RESTRICTIONS.with_passthrough_modules("tests"))
"""A sandbox that does not import the test's module for each run, for tests that make many runs."""


def stretched(seconds):
    """Return a time that a test waits out, but into which a few calls to the server must fit.

    An example is a lease that has to be entered before it expires. ``seconds`` suits the tuned
    server, and a slower one gets more.
    """
    return seconds * SLOWNESS


def where(placement):
    """Return the placement that a value of the ``placement`` fixture stands for."""
    return ChildWorkflow() if placement == "child" else None


def own_name():
    """Return this test's task queue, from inside a workflow.

    It is read from the start of the workflow ID, because a replayer has another task queue.
    """
    return workflow.info().workflow_id[:17]


def mutex():
    """Return a ``Mutex`` in a lock namespace of this test's own."""
    return Mutex(own_name())


async def note(text):
    """Append ``text`` to the runner's ``trace``, through an activity."""
    await workflow.execute_activity("note", text, start_to_close_timeout=MINUTE)


async def gate(name, **options):
    """Note ``name``, then wait in an activity until the test calls ``open(name)``."""
    await workflow.execute_activity("gate", name, start_to_close_timeout=MINUTE, **options)


async def fail(message):
    """Run an activity that fails."""
    await workflow.execute_activity(
        "fail", message, start_to_close_timeout=MINUTE, retry_policy=ONCE
    )


async def forever():
    await asyncio.Future()


async def until(condition):
    """Poll the async ``condition`` until its result is true, and return that result."""
    while not (found := await condition()):
        await asyncio.sleep(0.02)
    return found


def workflows_of(*roots):
    """Return the workflows that the code of ``roots`` refers to, directly or indirectly.

    Registering every workflow of a test module would be slow, because the sandbox imports the
    module again for each one.
    """
    seen, found, stack = set(), {}, list(roots)
    while stack:
        value = stack.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if inspect.isclass(value):
            if "__temporal_workflow_definition" in vars(value):
                found[value] = None
            stack += [m for m in vars(value).values() if callable(m)]
        elif inspect.isfunction(value):
            if hasattr(value, "workflow"):
                found[value.workflow] = None
            codes = [value.__code__]
            for code in codes:
                codes += [c for c in code.co_consts if isinstance(c, types.CodeType)]
                used = (value.__globals__.get(name) for name in code.co_names)
                stack += [v for v in used if getattr(v, "__module__", "").startswith("tests.")]
    return list(found)


class ProgramRunner:
    """Runs ``@thread`` functions and workflow classes as top-level workflows.

    Its workers serve the activities behind ``note``, ``gate`` and ``fail``, and ``trace`` lists
    what has been noted. With ``cache`` off, they replay a workflow before each of its tasks.
    """

    def __init__(self, temporal, cache=True):
        self.temporal = temporal
        self.client = temporal.client
        self.cache = cache
        self.trace = []
        self._changed = asyncio.Condition()
        self._gates = defaultdict(asyncio.Event)

    async def add(self, text):
        async with self._changed:
            self.trace.append(text)
            self._changed.notify_all()

    async def seen(self, *texts):
        """Wait until each of ``texts`` is in ``trace``."""

        async def wait():
            async with self._changed:
                await self._changed.wait_for(lambda: all(t in self.trace for t in texts))

        await self.temporal.unless_task_fails(wait())

    def open(self, *names):
        """Let the workflows that wait in ``gate(name)`` go on, now and later."""
        for name in names:
            self._gates[name].set()

    @activity.defn(name="note")
    async def _note(self, text: str) -> None:
        await self.add(text)

    @activity.defn(name="gate")
    async def _gate(self, name: str) -> None:
        await self.add(name)
        await self._gates[name].wait()

    @activity.defn(name="fail")
    async def _fail(self, message: str) -> None:
        raise ApplicationError(message)

    @property
    def activities(self):
        return [self._note, self._gate, self._fail]

    def worker(self, *roots, activities=(), **options):
        options.setdefault("max_cached_workflows", 1000 if self.cache else 0)
        options.setdefault("sticky_queue_schedule_to_start_timeout", timedelta(seconds=1))
        options.setdefault("max_heartbeat_throttle_interval", timedelta(milliseconds=100))
        options.setdefault("default_heartbeat_throttle_interval", timedelta(milliseconds=100))
        options.setdefault("workflow_runner", RUNNER if self.cache else LIGHT_RUNNER)
        if activities is not None:
            activities = [*self.activities, *activities]
        return self.temporal.worker(workflows_of(*roots), activities or (), **options)

    async def start(self, root, *args, **options):
        return await self.temporal.start(getattr(root, "workflow", root).run, *args, **options)

    @asynccontextmanager
    async def running(self, root, *args, **worker_options):
        async with self.worker(root, **worker_options):
            yield await self.start(root, *args)

    async def queue_update(self, handle, name, *args):
        """Send an update that no worker has to take yet, and return its task once it is queued."""
        ref = UpdateRef(workflow_execution={"workflow_id": handle.id}, update_id=uuid.uuid4().hex)
        poll = PollWorkflowExecutionUpdateRequest(namespace=self.client.namespace, update_ref=ref)

        async def admitted():
            with suppress(RPCError):
                return await self.client.workflow_service.poll_workflow_execution_update(poll)

        task = asyncio.create_task(handle.execute_update(name, args=args, id=ref.update_id))
        await until(admitted)
        return task

    async def result(self, handle):
        return await self.temporal.result(handle)

    async def run(self, root, *args, **worker_options):
        async with self.running(root, *args, **worker_options) as handle:
            return await self.result(handle)

    async def error(self, handle):
        """Wait for the workflow to fail, and return the cause."""
        with pytest.raises(WorkflowFailureError) as failure:
            await self.result(handle)
        return failure.value.cause

    async def failure(self, root, *args, **worker_options):
        """Run a workflow that must fail, and return the cause."""
        async with self.running(root, *args, **worker_options) as handle:
            return await self.error(handle)

    async def bug(self, root, *args, **worker_options):
        """Run a workflow whose task must fail, and return the exception that fails it."""
        async with self.running(root, *args, **worker_options) as handle:
            ended = asyncio.ensure_future(handle.result())
            failed = asyncio.ensure_future(self.temporal.task_failure())
            await asyncio.wait([ended, failed], return_when=asyncio.FIRST_COMPLETED)
            ended.cancel()
            assert failed.done(), f"no task failed: {ended}"
            return failed.result()


async def events(handle, kind):
    """Return the attributes of the history's events of one kind, such as ``timer_started``."""
    field = f"{kind}_event_attributes"
    return [getattr(e, field) for e in (await handle.fetch_history()).events if e.HasField(field)]
