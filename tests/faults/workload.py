"""Who asks for which lock, and how. Workflows and scripts play the same rounds."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from temporal_threads import LockLostError, LockTimeoutError, Mutex, ResourcePool, Semaphore
from temporal_threads.locks.protocol import Address

NAMESPACE = "faults"
TASK_QUEUE = "jobs"

GRACE = 4
"""The shortest that the library's promises hold for while a worker is cut off from the server."""
SHORT_LEASE, LONG_LEASE = 3, 600
"""The long one outlasts the run's patience, so that a lock which waits one out counts as stuck."""
HEARTBEAT_TIMEOUT = 2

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
    local: bool = False

    @classmethod
    def draw(cls, random, target):
        return cls(
            *target,
            unlock_timeout=SHORT_LEASE if random.random() < 0.15 else LONG_LEASE,
            wait_timeout=random.choices([None, 0, 0.2], [92, 4, 4])[0],
            os=random.choice(["", "", "linux", "mac"]),
            extends=random.random() < 0.05,
            in_block=random.random() < 0.8,
            local=random.random() < 0.6,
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
                sections.append(await round.play(holder, _local if round.local else _remote))
        return sections


_OPTIONS = {
    "start_to_close_timeout": timedelta(minutes=1),
    "retry_policy": RetryPolicy(timedelta(milliseconds=100), maximum_attempts=3),
}


def _local(fields):
    fields.update(via="local activity", workflow_id=workflow.info().workflow_id)
    return workflow.execute_local_activity("append", fields, **_OPTIONS)


def _remote(fields):
    fields.update(via="activity", workflow_id=workflow.info().workflow_id)
    timeout = timedelta(seconds=HEARTBEAT_TIMEOUT)
    return workflow.execute_activity("append", fields, heartbeat_timeout=timeout, **_OPTIONS)
