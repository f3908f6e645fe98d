"""The workflows and activities of the upgrade tests.

The release and today's code both run this module, so it may use only the release's public names.
"""

import asyncio
import json
import os
from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity, workflow

from temporal_threads import (
    ChildWorkflow,
    Mutex,
    ResourcePool,
    Semaphore,
    Variable,
    parallel_map,
    per_item,
    signal_channel,
    spawn,
    thread,
    wait_all,
)

RELEASE, TODAY = "release", "today"
VERSION_VARIABLE = "UPGRADE_TEST_VERSION"

CAPACITY = {"mutex": 1, "semaphore": 2, "pool": 2}
MEMBERS = ["bot-1", "bot-2"]
ITEMS = 20
ITEMS_FOR_RELEASE = 8

TOTAL = Variable("total", int)
RESUMED = Variable("resumed", bool)

_MINUTE = timedelta(minutes=1)
_LEASE = timedelta(hours=1)


@activity.defn
async def version() -> str:
    """Say which version of the library this worker runs."""
    return os.environ[VERSION_VARIABLE]


@thread
async def count(amount: int) -> list[str]:
    """Add to the total before and after the pause. Returns the version that ran each half."""
    before = await workflow.execute_activity(version, start_to_close_timeout=_MINUTE)
    await TOTAL.add(amount)
    await RESUMED.wait_until(bool)
    await TOTAL.update(lambda total: total + 100 * amount)
    return [before, await workflow.execute_activity(version, start_to_close_timeout=_MINUTE)]


@workflow.defn
class Counting:
    """Runs a thread in each placement. They share variables, and pause until ``resume``."""

    def __init__(self) -> None:
        self._total = 0

    @workflow.run
    async def run(self) -> tuple[int, list[list[str]]]:
        TOTAL.declare(0)
        RESUMED.declare(False)
        threads = [spawn(count, 1), spawn(count, 2, placement=ChildWorkflow())]
        self._total = await TOTAL.wait_until(lambda total: total == 3)
        await signal_channel("resume", str).receive()
        await RESUMED.set(True)
        versions = await wait_all(*threads)
        return await TOTAL.get(), versions

    @workflow.query
    def total(self) -> int:
        return self._total


@workflow.defn
class Inbox:
    """Reads one order for each ``next`` signal, and carries the unread ones to a new run."""

    @workflow.init
    def __init__(self, wanted: int, orders: list[str]) -> None:
        self._orders = orders

    @workflow.run
    async def run(self, wanted: int, orders: list[str]) -> list[str]:
        await signal_channel("next", str).receive()
        orders = [*orders, await signal_channel("order", str).receive()]
        if len(orders) < wanted:
            workflow.continue_as_new(args=[wanted, orders])
        return orders

    @workflow.query
    def orders(self) -> list[str]:
        return self._orders


@per_item
async def square(number: int) -> tuple[int, str]:
    """The release does the first few items, and is still in the next ones when it is stopped."""
    if await version() == RELEASE and number >= ITEMS_FOR_RELEASE:
        await asyncio.Future()
    return number * number, await version()


@workflow.defn
class Squares:
    @workflow.run
    async def run(self) -> list[tuple[int, str]]:
        return await parallel_map(
            square, range(ITEMS), batch_size=2, concurrency=2, start_to_close_timeout=_MINUTE
        )


@dataclass
class Visit:
    """One caller's use of a lock."""

    name: str
    kind: str
    namespace: str
    journal: str
    """The path of the file in which callers note that they enter and leave."""
    in_child: bool
    """Whether a child-workflow thread does the work, under the lease that it inherits."""


@dataclass
class Entry:
    """A line of the journal."""

    name: str
    event: str
    resource: str
    token: int
    version: str = ""


@activity.defn
async def note(journal: str, entry: Entry) -> None:
    line = json.dumps(vars(entry) | {"version": await version()})
    with open(journal, "a") as file:
        file.write(f"{line}\n")


@thread
async def work(visit: Visit, resource: str, token: int) -> None:
    """The critical section, which lasts until the signal ``leave``."""

    async def write(event: str) -> None:
        args = [visit.journal, Entry(visit.name, event, resource, token)]
        await workflow.execute_activity(note, args=args, start_to_close_timeout=_MINUTE)

    await write("enter")
    await signal_channel("leave", str).receive()
    await write("leave")


@workflow.defn
class Caller:
    """Takes a lock, works under it, and returns its token."""

    @workflow.run
    async def run(self, visit: Visit) -> int:
        if visit.kind == "mutex":
            request = Mutex(visit.namespace).lock("r", _LEASE)
        elif visit.kind == "semaphore":
            permits = CAPACITY["semaphore"]
            request = Semaphore(visit.namespace).acquire("r", _LEASE, permits=permits)
        else:
            request = ResourcePool(visit.namespace, "r").acquire(_LEASE, labels={"os": "linux"})
        placement = ChildWorkflow(id=f"{workflow.info().workflow_id}-work")
        async with request as lease:
            await spawn(
                work,
                visit,
                lease.resource,
                lease.token,
                placement=placement if visit.in_child else None,
            )
        return lease.token


@workflow.defn
class Carrier:
    """Holds the mutex through two runs, and returns each one's token. Only today's code runs it."""

    @workflow.run
    async def run(self, namespace: str, tokens: list[int]) -> list[int]:
        async with Mutex(namespace).lock("r", _LEASE, carry=True) as lease:
            if not tokens:
                workflow.continue_as_new(args=[namespace, [lease.token]])
            await signal_channel("leave", str).receive()
        return [*tokens, lease.token]


@workflow.defn
class FillPool:
    @workflow.run
    async def run(self, namespace: str) -> None:
        pool = ResourcePool(namespace, "r")
        await pool.add("unsuitable", labels={"os": "mac"})
        for member in MEMBERS:
            await pool.add(member, labels={"os": "linux"})


WORKFLOWS = [Counting, Inbox, Squares, Caller, Carrier, FillPool, count.workflow, work.workflow]
ACTIVITIES = [version, note, square.activity]
