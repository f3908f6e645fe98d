"""The callers in the cost benchmark."""

import asyncio
from datetime import timedelta

from temporalio import activity, workflow

from temporal_threads import Mutex, ResourcePool, Semaphore


def ask(kind: str, resource: str, unlock_timeout: float | None):
    if kind == "pool":
        return ResourcePool("cost", "bots").acquire(unlock_timeout)
    if kind == "semaphore":
        return Semaphore("cost").acquire(resource, unlock_timeout, permits=1)
    return Mutex("cost").lock(resource, unlock_timeout)


@workflow.defn
class Holds:
    """Takes a lock for ever, or waits for it."""

    @workflow.run
    async def run(self, kind: str, resource: str) -> None:
        async with ask(kind, resource, None):
            await asyncio.Future()


@workflow.defn
class Locks:
    """Takes a mutex and releases it at once."""

    @workflow.run
    async def run(self, resource: str, unlock_timeout: float | None) -> None:
        async with ask("mutex", resource, unlock_timeout):
            pass


@activity.defn
async def idle() -> None:
    await asyncio.Future()


@workflow.defn
class Guarded:
    """Runs activities under one lease. They start one after another, and never end."""

    @workflow.run
    async def run(self, count: int) -> None:
        async with ask("mutex", "guarded", None):
            for _ in range(count):
                workflow.start_activity(idle, start_to_close_timeout=timedelta(hours=1))
                await workflow.sleep(3 / count)
            await asyncio.Future()
