"""Requests and settings that the release does not know. Only today's code runs this module."""

from temporalio import workflow

from temporal_threads import Mutex, ResourcePool, Semaphore, lock_all

_LEASE_SECONDS = 3_600

KINDS = {
    "reader": "mutex",
    "priority": "mutex",
    "priority in a pool": "pool",
    "count": "semaphore",
    "lock_all": "mutex",
    "acquire_all": "pool",
}
"""Each new request, with the kind of the lock "r" that it asks first."""
DEFAULTS = {"default mutex": "mutex", "default semaphore": "semaphore", "default pool": "pool"}
"""These name the new arguments, and give them their defaults."""


def request_for(name, namespace, client=None):
    mutex, semaphore = Mutex(namespace, client=client), Semaphore(namespace, client=client)
    pool, seconds = ResourcePool(namespace, "r", client=client), _LEASE_SECONDS
    return {
        "reader": lambda: mutex.lock("r", seconds, shared=True),
        "priority": lambda: mutex.lock("r", seconds, priority=1),
        "priority in a pool": lambda: pool.acquire(seconds, priority=5),
        "count": lambda: semaphore.acquire("r", seconds, permits=2, count=2),
        "lock_all": lambda: lock_all(mutex.lock("r", seconds), mutex.lock("s", seconds)),
        "acquire_all": lambda: pool.acquire_all([{"os": "linux"}] * 2, seconds),
        "default mutex": lambda: mutex.lock("r", seconds, shared=False, priority=3),
        "default semaphore": lambda: semaphore.acquire(
            "r", seconds, permits=2, count=1, priority=3
        ),
        "default pool": lambda: pool.acquire(seconds, priority=3),
    }[name]()


@workflow.defn
class NewCaller:
    """Makes one of those requests, and holds it until the signal ``leave``."""

    def __init__(self) -> None:
        self._holds = self._may_leave = False

    @workflow.run
    async def run(self, name: str, namespace: str) -> None:
        async with request_for(name, namespace):
            self._holds = True
            await workflow.wait_condition(lambda: self._may_leave)

    @workflow.signal
    def leave(self) -> None:
        self._may_leave = True

    @workflow.query
    def holds(self) -> bool:
        return self._holds
