"""Callers and fixtures for the tests of readers, priorities, counts, sizes, drains and groups."""

import pytest

from temporal_threads import LockError, Mutex, ResourcePool, Semaphore, thread
from tests.locks.support import take
from tests.support import gate, own_name, until


@thread
async def asks(name: str, kind: str, options: dict) -> str | None:
    """Hold "r" until the gate ``name`` opens. Give ``previous_outcome``, or the error's message."""
    if "permits" in options:
        request = Semaphore(own_name()).acquire("r", 60, **options)
    else:
        request = take(kind, **options)
    try:
        async with request as lease:
            await gate(name)
    except LockError as error:
        return error.message
    return lease.previous_outcome


async def queue(lock, root, *args, requests=1):
    """Start a caller, and wait until the lock has its requests, as holders or as waiters."""
    handle = await lock.runner.start(root, *args)

    async def arrived():
        state = await lock.state()
        tickets = [*state.holders, *state.waiters] if state else []
        return sum(ticket.workflow_id == handle.id for ticket in tickets) == requests

    await lock.runner.temporal.unless_task_fails(until(arrived))
    return handle


class Lab:
    """The locks of one test's namespace, for calls from the test's own process."""

    def __init__(self, runner):
        namespace, client = runner.temporal.task_queue, runner.client
        self.mutex = Mutex(namespace, client=client)
        self.semaphore = Semaphore(namespace, client=client)
        self.pool = ResourcePool(namespace, "r", client=client)


@pytest.fixture
async def lab(runner):
    async with runner.temporal.plugin.serve_locks(runner.client):
        yield Lab(runner)
