"""Who asks for which lock, and how. Workflows and scripts play the same rounds."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from temporal_threads import (
    LockLostError,
    LockTimeoutError,
    Mutex,
    ResourcePool,
    Semaphore,
    lock_all,
)
from temporal_threads.locks.protocol import Address
from tests.faults.ways import AWAITED, BLOCK, CARRIED, PRIORITY, READER, SEVERAL, SINGLE, Way
from tests.locks.as_one import AsOneRequest

NAMESPACE = "faults"
TASK_QUEUE = "jobs"

GRACE = 4
"""A second more than an activity may run with its lease unconfirmed, which is at least three."""
SHORT_LEASE, LONG_LEASE = 3, 600
"""The long one outlasts the run's patience, so that a lock which waits one out counts as stuck."""
HEARTBEAT_TIMEOUT = 2

SEATS, PERMITS = "seats", 3
POOL = "bots"
MEMBERS = {"bot-1": {"os": "linux"}, "bot-2": {"os": "mac"}}
# "bot-1" is asked for both directly and through the pool.
TARGETS = [
    ("mutex", "a"),
    ("semaphore", SEATS),
    ("pool", POOL),
    ("mutex", "b"),
    ("mutex", "bot-1"),
]
# A job keeps to one lock, or every job would soon queue at the one that a fault holds up.
LANES = [TARGETS[n] for n in (0, 1, 2, 0, 1, 2, 4, 3, 1, 3, 0, 2, 3, 1)]
LOCK_IDS = [Address(kind, NAMESPACE, name).lock_id for kind, name in [*TARGETS, ("mutex", "bot-2")]]


@dataclass
class Round:
    """One request for a lock, and one critical section under it."""

    kind: str
    name: str
    unlock_timeout: float = LONG_LEASE
    wait_timeout: float | None = None
    os: str = ""
    extends: bool = False
    way: Way = field(default_factory=Way)
    priority: int = 3
    beside: str = ""
    """A second mutex. Only ``lock_all`` nests locks here, so no cycle can form."""

    @classmethod
    def draw(cls, random, target, ways):
        way, (kind, name) = Way.draw(random, ways), target
        if way.terms == READER and kind != "mutex":
            way = replace(way, terms=SINGLE)
        others = [each for kind, each in TARGETS if kind == "mutex" and each != name]
        # Without a block, the loss of a workflow's lease would fail the whole job.
        short = way.hold in (BLOCK, CARRIED) and random.random() < 0.2
        return cls(
            *target,
            unlock_timeout=SHORT_LEASE if short else LONG_LEASE,
            wait_timeout=random.choices([None, 0, 0.2], [92, 4, 4])[0],
            os=random.choice(["", "", "linux", "mac"]),
            extends=random.random() < 0.05,
            way=way,
            priority=random.choice([1, 2, 4, 5]) if way.terms == PRIORITY else 3,
            beside=random.choice(others) if (kind, way.terms) == ("mutex", SEVERAL) else "",
        )

    @property
    def count(self):
        return 2 if (self.kind, self.way.terms) == ("semaphore", SEVERAL) else 1

    def ask(self, client):
        """Of several leases, the section runs under the first."""
        options = {"wait_timeout": self.wait_timeout, "grace": GRACE}
        options |= {"carry": self.way.hold == CARRIED, "priority": self.priority}
        if self.kind == "mutex":
            lock = partial(Mutex(NAMESPACE, client=client).lock, **options)
            request = lock(self.name, self.unlock_timeout, shared=self.way.terms == READER)
            if self.beside:
                return AsOneRequest(lock_all(request, lock(self.beside, self.unlock_timeout)))
            return request
        if self.kind == "semaphore":
            semaphore = Semaphore(NAMESPACE, client=client)
            options |= {"permits": PERMITS, "count": self.count}
            return semaphore.acquire(self.name, self.unlock_timeout, **options)
        pool = ResourcePool(NAMESPACE, self.name, client=client)
        labels = {"os": self.os} if self.os else {}
        if self.way.terms == SEVERAL:
            return AsOneRequest(pool.acquire_all([labels, {}], self.unlock_timeout, **options))
        return pool.acquire(self.unlock_timeout, labels=labels, **options)

    async def play(self, holder, holding, append):
        """Run ``append`` under the lease that the context manager ``holding`` gives.

        Gives the ID of the section, if it ran and the lease stood until it was released.
        """
        with suppress(LockLostError, LockTimeoutError):
            async with holding as lease:
                if self.extends:
                    await lease.extend(1)
                return await append(
                    {
                        "resource": lease.resource,
                        "token": lease.token,
                        "holder": holder,
                        "permits": PERMITS if self.kind == "semaphore" else 1,
                        "count": self.count,
                        "terms": self.way.terms,
                        "pooled": self.kind == "pool",
                        "short_lease": self.unlock_timeout == SHORT_LEASE,
                    }
                )
        return None

    def holding(self, client=None):
        return self.ask(client) if self.way.hold == BLOCK else _Unlocking(self, client)


class _Unlocking:
    """Holds a lease without a block of the library's, from ``await`` until ``unlock()``."""

    def __init__(self, round, client):
        self._round, self._client = round, client

    async def __aenter__(self):
        taking = self._take()
        self._lease = await (
            taking if self._round.way.hold == AWAITED else asyncio.create_task(taking)
        )
        return self._lease

    async def __aexit__(self, *_):
        await self._lease.unlock()

    async def _take(self):
        return await self._round.ask(self._client)
