"""Callers for the lock tests, and ways to look at a lock."""

import asyncio
from dataclasses import dataclass

from temporalio import workflow

from temporal_threads import LockError, Mutex, ResourcePool, Semaphore, thread
from temporal_threads.client.lookup import plain_client
from temporal_threads.locks.protocol import REVOKE_SIGNAL, Address, encode
from temporal_threads.locks.status.query import query_state
from temporal_threads.proto.locks_pb2 import Revoke
from tests.resets import reset_after
from tests.support import events, gate, note, own_name, until

KINDS = ["mutex", "semaphore", "pool"]


def take(kind, unlock_timeout=60, *, namespace=None, client=None, resource="r", **options):
    """Ask for a lock of this kind that admits one holder. A pool has the one member "r"."""
    namespace = namespace or own_name()
    if kind == "mutex":
        return Mutex(namespace, client=client).lock(resource, unlock_timeout, **options)
    if kind == "semaphore":
        semaphore = Semaphore(namespace, client=client)
        return semaphore.acquire(resource, unlock_timeout, permits=1, **options)
    return ResourcePool(namespace, resource, client=client).acquire(unlock_timeout, **options)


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
        self.id = Address(kind, self.namespace, resource).lock_id
        self.handle = plain_client(runner.client).get_workflow_handle(self.id)

    async def prepare(self):
        """Give a pool its member. The other kinds need no preparing."""
        if self.kind == "pool":
            await ResourcePool(self.namespace, "r", client=self.runner.client).add("r")
        return self

    def terms(self, **terms):
        return Terms(self.kind, **terms)

    def take(self, unlock_timeout=60, **options):
        """Ask for the lock from the test's own process."""
        client = self.runner.client
        return take(self.kind, unlock_timeout, namespace=self.namespace, client=client, **options)

    async def state(self):
        return await query_state(plain_client(self.runner.client), self.id)

    async def until(self, holders, waiters):
        """Wait until the lock has this many holders and waiters, and give its state."""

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
        handle = await self.runner.start(root, name, self.terms(**terms))

        async def queued():
            state = await self.state()
            return state and any(w.workflow_id == handle.id for w in state.waiters)

        await self.runner.temporal.unless_task_fails(until(queued))
        return handle


async def revoke(lock):
    """End every lease on the lock, as an operator would."""
    await lock.handle.signal(REVOKE_SIGNAL, encode(Revoke(reason="the operator said so")))


async def reset(runner, handle, after, **options):
    """Reset to the first workflow task that follows an event of the kind ``after``."""
    return await reset_after(runner.client, handle, after, **options)
