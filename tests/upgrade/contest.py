"""Leading callers through a lock one step at a time, and checking what they did."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from pathlib import Path

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from tests.upgrade.programs import CAPACITY, Caller, Entry, FillPool, Visit

_PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.05


async def until(what: str, reached: Callable[[], Awaitable[object]]) -> None:
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not await reached():
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        raise AssertionError(
            f"waited in vain until {what}: look for a failed workflow task in the captured stderr"
        ) from None


class Contest:
    """One lock and its callers.

    A caller stays in its critical section until the test tells it to leave. So if the lock lets in
    one too many, the journal is sure to show it, however the processes are scheduled.
    """

    def __init__(self, client: Client, kind: str, folder: Path) -> None:
        self.client = client
        self.kind = kind
        self.capacity = CAPACITY[kind]
        self.lock_id = f"{kind}:{kind}-test:r"
        self._namespace = f"{kind}-test"
        self._visits: list[Visit] = []
        self._journal = folder / f"{kind}.jsonl"
        self._journal.touch()

    async def prepare(self, task_queue: str) -> None:
        if self.kind == "pool":
            await self.client.execute_workflow(
                FillPool.run, self._namespace, id="fill-pool", task_queue=task_queue
            )

    async def start(
        self, task_queue: str, *, in_child: bool = False, namespace: str | None = None
    ) -> str:
        """Start a caller, and give its workflow ID."""
        name = f"{self.kind}-caller-{len(self._visits)}"
        visit = Visit(name, self.kind, namespace or self._namespace, str(self._journal), in_child)
        self._visits.append(visit)
        await self.client.start_workflow(Caller.run, visit, id=name, task_queue=task_queue)
        return name

    async def join(
        self, task_queue: str, *, in_child: bool = False, namespace: str | None = None
    ) -> None:
        """Start a caller, and wait until it is in its critical section or in the lock's queue."""
        name = await self.start(task_queue, in_child=in_child, namespace=namespace)

        async def arrived() -> bool:
            if name in self.entered():
                return True
            # A pool's caller is also queued for a moment while the pool borrows a free member.
            holders, waiters = await self.holders_and_waiters()
            return name in waiters and len(holders) >= self.capacity

        await until(f"{name} holds or waits", arrived)

    async def roll_over(self) -> None:
        """Make the lock continue as new, so that its table is carried state."""
        lock = self.client.get_workflow_handle(self.lock_id)
        run_id = (await lock.describe()).run_id

        async def continued() -> bool:
            await asyncio.gather(*(lock.signal("temporal-threads.wake") for _ in range(10)))
            # The answer comes once the lock has acted on those signals.
            await lock.query("status")
            return (await lock.describe()).run_id != run_id

        await until(f"{self.lock_id} has continued as new", continued)

    async def finish(self) -> None:
        """Have the callers leave in the order in which they came, and check the journal."""
        tokens = []
        for number, visit in enumerate(self._visits):
            await self._wait_for_entries(min(number + self.capacity, len(self._visits)))
            assert visit.name in self.entered(), f"{visit.name} was overtaken"
            worker_id = f"{visit.name}-work" if visit.in_child else visit.name
            await self.client.get_workflow_handle(worker_id).signal("leave", "now")
            tokens.append(await result_of(self.client, visit.name))
        self._check_exclusion()
        entries = self.entries("enter")
        assert self.entered() == [visit.name for visit in self._visits]
        assert [entry.token for entry in entries] == tokens
        for resource in {entry.resource for entry in entries}:
            own = [entry.token for entry in entries if entry.resource == resource]
            assert own == sorted(set(own)), f"the tokens of {resource} do not rise"

        async def free() -> bool:
            return await self.holders_and_waiters() == ([], [])

        await until(f"{self.lock_id} is free", free)

    async def holders_and_waiters(self) -> tuple[list[str], list[str]]:
        """Read their workflow IDs with the query that docs/reference/lock-protocol.md describes."""
        try:
            state = await self.client.get_workflow_handle(self.lock_id).query("status")
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            state = {}
        holders, waiters = (state.get(role, []) for role in ("holders", "waiters"))
        return [t["workflow_id"] for t in holders], [t["workflow_id"] for t in waiters]

    async def hosts(self) -> set[str]:
        """The versions whose workers have served the lock's present run."""
        history = await self.client.get_workflow_handle(self.lock_id).fetch_history()
        tasks = [event.workflow_task_completed_event_attributes for event in history.events]
        return {task.identity for task in tasks if task.identity}

    def entries(self, event: str | None = None) -> list[Entry]:
        # The last piece is empty, or still being written. A retried activity repeats its line.
        lines = dict.fromkeys(self._journal.read_text().split("\n")[:-1])
        entries = [Entry(**json.loads(line)) for line in lines]
        return [entry for entry in entries if event in (None, entry.event)]

    def entered(self) -> list[str]:
        return [entry.name for entry in self.entries("enter")]

    async def _wait_for_entries(self, count: int) -> None:
        async def enough() -> bool:
            return len(self.entered()) >= count

        await until(f"{count} callers of {self.lock_id} have entered", enough)

    def _check_exclusion(self) -> None:
        permits = self.capacity if self.kind == "semaphore" else 1
        inside: dict[str, str] = {}
        for entry in self.entries():
            if entry.event == "leave":
                del inside[entry.name]
                continue
            inside[entry.name] = entry.resource
            sharing = [name for name, resource in inside.items() if resource == entry.resource]
            assert len(sharing) <= permits, f"{sharing} held {entry.resource} at the same time"


async def result_of(client: Client, workflow_id: str) -> object:
    handle = client.get_workflow_handle(workflow_id)

    async def closed() -> bool:
        run = await handle.describe()
        return run.close_time is not None and run.status.name != "CONTINUED_AS_NEW"

    await until(f"{workflow_id} has ended", closed)
    return await handle.result()
