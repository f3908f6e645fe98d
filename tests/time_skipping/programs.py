"""Workflows that keep locks for days. The tests and the benchmark share them."""

from datetime import timedelta

from temporalio import activity, workflow

from temporal_threads import Mutex, ResourcePool, Semaphore, thread

DAY = timedelta(days=1)
MINUTE = timedelta(minutes=1)
KINDS = ["mutex", "semaphore", "pool"]


def take(kind, unlock_timeout, client=None, **options):
    """Ask for a lock that admits one holder. The pool's one member is the mutex's resource."""
    if kind == "mutex":
        return Mutex("lab", client=client).lock("bench", unlock_timeout, **options)
    if kind == "semaphore":
        semaphore = Semaphore("lab", client=client)
        return semaphore.acquire("bench", unlock_timeout, permits=1, **options)
    return ResourcePool("lab", "benches", client=client).acquire(unlock_timeout, **options)


async def fill_pool(client):
    await ResourcePool("lab", "benches", client=client).add("bench")


@activity.defn
async def work() -> None:
    pass


@thread
async def hold_for(kind: str, days: float, has_deadline: bool = True) -> list[float]:
    """Work at both ends of the lease, and give the times at which it began and ended."""
    async with take(kind, (days + 1) * DAY if has_deadline else None):
        began = workflow.time()
        await workflow.execute_activity(work, start_to_close_timeout=MINUTE)
        await workflow.sleep(days * DAY)
        await workflow.execute_activity(work, start_to_close_timeout=MINUTE)
        return [began, workflow.time()]


def in_days(spans):
    """Give the holders' spans in order, in whole days since the first began."""
    first = min(spans)[0]
    return [[round((at - first) / DAY.total_seconds()) for at in span] for span in sorted(spans)]
