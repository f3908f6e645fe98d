"""A caller that nests any locks, and ways to steer the search for deadlocks."""

import asyncio
import threading
from contextlib import AsyncExitStack

from temporal_threads import DeadlockError, Mutex, ResourcePool, Semaphore, lock_all, thread
from temporal_threads.locks.server import deadlocks
from tests.locks.support import take
from tests.support import gate, own_name, until


def request(step):
    terms = dict(step)
    if "all" in terms:
        return ResourcePool(own_name(), "r").acquire_all(terms.pop("all"), 600, **terms)
    if "each" in terms:
        return lock_all(*(Mutex(own_name()).lock(name, 600) for name in terms["each"]))
    if "permits" in terms:
        return Semaphore(own_name()).acquire(terms.pop("resource", "r"), 600, **terms)
    return take(terms.pop("kind", "mutex"), 600, **terms)


@thread
async def nests(name: str, steps: list[dict]) -> list[str]:
    """Take each lock inside the last, with a gate between. Give the cycle, if one refuses it."""
    try:
        async with AsyncExitStack() as blocks:
            for number, step in enumerate(steps):
                if number:
                    await gate(f"{name} {number}")
                await blocks.enter_async_context(request(step))
    except DeadlockError as error:
        return error.cycle
    return []


async def waiting(lock, handle):
    """Wait until a workflow's request is in the lock's queue."""

    async def queued():
        state = await lock.state()
        return state and any(ticket.workflow_id == handle.id for ticket in state.waiters)

    await lock.runner.temporal.unless_task_fails(until(queued))


def hold_back_searches(monkeypatch):
    """Keep each search from its second look, and so keep cycles standing, until ``set()``."""
    permission, confirm = threading.Event(), deadlocks._LockWatch._confirm_and_break

    async def when_permitted(*args):
        # Searches run on another thread's loop.
        while not permission.is_set():
            await asyncio.sleep(0.02)
        await confirm(*args)

    monkeypatch.setattr(deadlocks._LockWatch, "_confirm_and_break", when_permitted)
    return permission
