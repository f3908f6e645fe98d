"""Callers for the lock tests, and ways to look at a lock."""

import asyncio
from dataclasses import dataclass

from temporalio import workflow

from temporal_threads import LockError, Mutex, ResourcePool, Semaphore, lock_all, thread
from temporal_threads.client.lookup import plain_client
from temporal_threads.locks.protocol import REVOKE_SIGNAL, Address, encode
from temporal_threads.locks.status.query import query_state
from temporal_threads.proto.locks_pb2 import Revoke
from tests.locks.as_one import AsOneRequest
from tests.resets import reset_after
from tests.support import events, gate, note, own_name, until

KINDS = ["mutex", "semaphore", "pool"]
VARIANTS = {
    "reader": "mutex",
    "urgent": "pool",
    "count": "semaphore",
    "resized": "semaphore",
    "lock_all": "mutex",
    "acquire_all": "pool",
}
"""Other ways to take a lock of some kind. A test runs those for which it takes another path."""


def take(kind, unlock_timeout=60, *, namespace=None, client=None, resource="r", **options):
    """Ask for a lock of this kind or variant, which then admits nobody but another reader.

    A pool has the one member "r", and for ``acquire_all`` a second.
    """
    namespace = namespace or own_name()
    options |= {
        "reader": {"shared": True},
        "urgent": {"priority": 1},
        "semaphore": {"permits": 1},
        "count": {"permits": 3, "count": 2},
        "resized": {"permits": 5},
    }.get(kind, {})
    if VARIANTS.get(kind, kind) == "mutex":
        mutex = Mutex(namespace, client=client)
        request = mutex.lock(resource, unlock_timeout, **options)
        if kind != "lock_all":
            return request
        # The other lock comes later in the order, so it is the first whose deadline is deferred.
        return AsOneRequest(
            lock_all(request, mutex.lock(f"{resource}2", None, shared=True, **options))
        )
    if VARIANTS.get(kind, kind) == "semaphore":
        return Semaphore(namespace, client=client).acquire(resource, unlock_timeout, **options)
    pool = ResourcePool(namespace, resource, client=client)
    if kind == "acquire_all":
        return AsOneRequest(pool.acquire_all([{}, {}], unlock_timeout, **options))
    return pool.acquire(unlock_timeout, **options)


@dataclass
class Terms:
    """The arguments of ``take``, in a form that a test can pass to a workflow."""

    kind: str = "mutex"
    unlock_timeout: float | None = 60
    grace: float = 60
    wait_timeout: float | None = None
    resource: str = "r"

    def take(self):
        options = {"grace": self.grace, "wait_timeout": self.wait_timeout}
        return take(self.kind, self.unlock_timeout, resource=self.resource, **options)


@thread
async def holder(name: str, terms: Terms) -> int | str:
    """Hold the lock until the gate ``name`` opens. Give the token, or the error's class name."""
    try:
        async with terms.take() as lease:
            await gate(name)
            await note(f"{name} leaves")
    except LockError as error:
        return type(error).__name__
    return lease.token


@thread
async def sleeper(name: str, terms: Terms) -> None:
    """Hold the lock for ever, with no activity running."""
    async with terms.take():
        await note(name)
        await asyncio.Future()


@workflow.defn
class Mailbox:
    """Collects the grants for a caller whose requests the test sends itself."""

    def __init__(self):
        self.signals = []

    @workflow.run
    async def run(self) -> None:
        await asyncio.Future()

    @workflow.signal(name="acquire-lock-event")
    def granted(self, release_name: str) -> None:
        self.signals.append(release_name)

    @workflow.query
    def grants(self) -> list[str]:
        return self.signals


async def signals(handle, name):
    """Give the signals called ``name`` that a workflow has received."""
    received = await events(handle, "workflow_execution_signaled")
    return [signal for signal in received if signal.signal_name == name]


class Lock:
    """The lock that ``take`` asks for, with ways for a test to look at it and to start callers."""

    def __init__(self, runner, kind="mutex", resource="r"):
        self.runner = runner
        self.kind = kind
        self.namespace = runner.temporal.task_queue
        self.id = Address(VARIANTS.get(kind, kind), self.namespace, resource).lock_id
        self.tickets_each = 2 if kind == "acquire_all" else 1
        self.handle = plain_client(runner.client).get_workflow_handle(self.id)

    async def prepare(self):
        """Give a pool its members, or a semaphore its size."""
        client = self.runner.client
        if VARIANTS.get(self.kind, self.kind) == "pool":
            members = ["r", "r2"][: self.tickets_each]
            await ResourcePool(self.namespace, "r", client=client).add_all(members)
        elif self.kind == "resized":
            await Semaphore(self.namespace, client=client).resize("r", permits=1)
        return self

    def terms(self, **terms):
        return Terms(self.kind, **terms)

    def rivals_terms(self, **terms):
        """Give terms that exclude those of ``terms``, which for a reader are a writer's."""
        return Terms("mutex" if self.kind == "reader" else self.kind, **terms)

    def take(self, unlock_timeout=60, **options):
        """Ask for the lock from the test's own process."""
        client = self.runner.client
        return take(self.kind, unlock_timeout, namespace=self.namespace, client=client, **options)

    async def state(self):
        return await query_state(plain_client(self.runner.client), self.id)

    async def until(self, holders, waiters):
        """Wait until this many callers hold and wait, and give the lock's state."""
        holders, waiters = holders * self.tickets_each, waiters * self.tickets_each

        async def reached():
            state = await self.state()
            return (
                state and (len(state.holders), len(state.waiters)) == (holders, waiters) and state
            )

        return await self.runner.temporal.unless_task_fails(until(reached))

    async def held_by(self, root, name, **terms):
        """Start a caller, and wait until it has the lock."""
        handle = await self.runner.start(root, name, self.terms(**terms))
        await self.runner.seen(name)
        return handle

    async def awaited_by(self, root, name, **terms):
        """Start a caller, and wait until it is in the queue."""
        handle = await self.runner.start(root, name, self.rivals_terms(**terms))

        async def queued():
            state = await self.state()
            own = [w for w in state.waiters if w.workflow_id == handle.id] if state else []
            return len(own) >= self.tickets_each

        await self.runner.temporal.unless_task_fails(until(queued))
        return handle


async def revoke(lock):
    """End every lease on the lock, as an operator would."""
    await lock.handle.signal(REVOKE_SIGNAL, encode(Revoke(reason="the operator said so")))


async def reset(runner, handle, after, **options):
    """Reset to the first workflow task that follows an event of the kind ``after``."""
    return await reset_after(runner.client, handle, after, **options)
