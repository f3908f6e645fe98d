"""Who asks for which lock, and how. Workflows and scripts play the same rounds."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from temporal_threads import LockLostError, LockTimeoutError, Mutex, ResourcePool, Semaphore
from temporal_threads.locks.protocol import Address

NAMESPACE = "faults"
TASK_QUEUE = "jobs"

GRACE = 4
"""A second more than an activity may run with its lease unconfirmed, which is at least three."""
SHORT_LEASE, LONG_LEASE = 3, 600
"""The long one outlasts the run's patience, so that a lock which waits one out counts as stuck."""
HEARTBEAT_TIMEOUT = 2

# What runs under a workflow's lease. Only the library's guard can stop a plain activity.
LOCAL, HEARTBEATING, PLAIN = "local activity", "heartbeating activity", "plain activity"

PERMITS = 2
POOL = "bots"
MEMBERS = {"bot-1": {"os": "linux"}, "bot-2": {"os": "mac"}}
# "bot-1" is asked for both directly and through the pool.
TARGETS = [
    ("mutex", "a"),
    ("semaphore", "seats"),
    ("pool", POOL),
    ("mutex", "b"),
    ("mutex", "bot-1"),
]
# A job keeps to one lock, or every job would soon queue at the one that a fault holds up.
LANES = [TARGETS[n] for n in (0, 1, 2, 0, 1, 2, 4, 3, 1, 3, 0, 2, 3, 1)]
LOCK_IDS = [Address(kind, NAMESPACE, name).lock_id for kind, name in [*TARGETS, ("mutex", "bot-2")]]


@dataclass
class Round:
    kind: str
    name: str
    unlock_timeout: float = LONG_LEASE
    wait_timeout: float | None = None
    os: str = ""
    extends: bool = False
    in_block: bool = True
    via: str = LOCAL

    @classmethod
    def draw(cls, random, target):
        return cls(
            *target,
            unlock_timeout=SHORT_LEASE if random.random() < 0.15 else LONG_LEASE,
            wait_timeout=random.choices([None, 0, 0.2], [92, 4, 4])[0],
            os=random.choice(["", "", "linux", "mac"]),
            extends=random.random() < 0.05,
            in_block=random.random() < 0.8,
            via=random.choices([LOCAL, HEARTBEATING, PLAIN], [6, 2, 2])[0],
        )

    def ask(self, client):
        options = {"wait_timeout": self.wait_timeout, "grace": GRACE}
        if self.kind == "mutex":
            return Mutex(NAMESPACE, client=client).lock(self.name, self.unlock_timeout, **options)
        if self.kind == "semaphore":
            semaphore = Semaphore(NAMESPACE, client=client)
            return semaphore.acquire(self.name, self.unlock_timeout, permits=PERMITS, **options)
        pool = ResourcePool(NAMESPACE, self.name, client=client)
        return pool.acquire(
            self.unlock_timeout, labels={"os": self.os} if self.os else {}, **options
        )

    async def play(self, holder, append, client=None):
        """Gives the ID of the section, if it ran and the lease stood until it was released."""

        async def work(lease):
            if self.extends:
                await lease.extend(1)
            return await append(
                {
                    "resource": lease.resource,
                    "token": lease.token,
                    "holder": holder,
                    "permits": PERMITS if self.kind == "semaphore" else 1,
                    "short_lease": self.unlock_timeout == SHORT_LEASE,
                }
            )

        with suppress(LockLostError, LockTimeoutError):
            # Without a block, the loss of a workflow's lease would fail the whole job.
            if self.in_block or self.unlock_timeout == SHORT_LEASE:
                async with self.ask(client) as lease:
                    return await work(lease)
            lease = await self.ask(client)
            try:
                return await work(lease)
            finally:
                await lease.unlock()
        return None


@workflow.defn
class Job:
    @workflow.run
    async def run(self, rounds: list[Round]) -> list[str | None]:
        sections = []
        for number, round in enumerate(rounds):
            # An activity fails if its worker is cut off or dies often enough.
            with suppress(ActivityError, ApplicationError):
                holder = f"{workflow.info().workflow_id}/{number}"
                sections.append(await round.play(holder, partial(_append, round.via)))
        return sections


def _append(via, fields):
    options = {
        "arg": {**fields, "via": via, "workflow_id": workflow.info().workflow_id},
        "start_to_close_timeout": timedelta(seconds=5 * GRACE),
        "retry_policy": RetryPolicy(timedelta(milliseconds=100), maximum_attempts=3),
    }
    if via == LOCAL:
        return workflow.execute_local_activity("append", **options)
    timeout = timedelta(seconds=HEARTBEAT_TIMEOUT) if via == HEARTBEATING else None
    return workflow.execute_activity("append", heartbeat_timeout=timeout, **options)
