"""Who owns a lease that has no block, and what happens to a caller that would wait for itself."""

import asyncio
import gc
from contextlib import suppress

import pytest
from temporalio import workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    ChildWorkflow,
    LockLostError,
    Mutex,
    ThreadFailedError,
    go,
    spawn,
    thread,
)
from tests import support
from tests.locks.support import Terms, revoke
from tests.support import forever, note


@workflow.defn
class Entity:
    """Takes a lease in some way, and keeps it for a later update to give back."""

    def __init__(self):
        self.lease = None
        self.taker_ended = False

    @workflow.run
    async def run(self, taker: str, then: str) -> None:
        if not taker.endswith("handler"):
            await self.take(taker, then)
        await forever()

    async def lock(self, then):
        self.lease = await Terms().take()
        if then == "fails":
            raise ApplicationError("the taker failed")
        if then == "is cancelled":
            asyncio.current_task().cancel()
            await forever()
        if then == "leaves a failed thread":
            spawn(support.fail, "nobody waits for this")

    async def lock_in_a_task(self, then):
        await asyncio.create_task(self.lock(then))

    async def take(self, taker, then):
        try:
            if taker.startswith("a bare task in the"):
                with suppress(ApplicationError, asyncio.CancelledError):
                    await self.lock_in_a_task(then)
            elif taker == "gather":
                [self.lease] = await asyncio.gather(Terms().take())
            elif taker == "wait_for":
                self.lease = await asyncio.wait_for(Terms().take(), 60)
            elif taker.endswith("thread"):
                start = go if taker == "a go thread" else spawn
                with suppress(ThreadFailedError):
                    await start(self.lock_in_a_task if "task" in taker else self.lock, then)
            elif taker.startswith("a task that"):
                self.task = asyncio.create_task(self.lock(then))
                if "waits" in taker:
                    await asyncio.sleep(0)
            else:
                await self.lock(then)
        finally:
            self.taker_ended = True

    @workflow.update
    async def by_update(self, taker: str, then: str) -> None:
        await self.take(taker, then)

    @workflow.signal
    async def by_signal(self, taker: str, then: str) -> None:
        await self.take(taker, then)

    @workflow.update
    async def give_back(self, how: str) -> str:
        await workflow.wait_condition(lambda: self.taker_ended and self.lease is not None)
        await note("a later workflow task")
        try:
            if how == "block":
                async with self.lease:
                    pass
            else:
                await self.lease.extend(1)
                await self.lease.unlock()
        except LockLostError:
            with pytest.raises(LockLostError, match="it was released when"):
                await self.lease.unlock()
            return "released"
        return "kept"


OWNERS = [
    ("the run method", "returns", "kept"),
    ("gather", "returns", "kept"),
    ("wait_for", "returns", "kept"),
    ("an update handler", "returns", "kept"),
    ("an update handler", "fails", "released"),
    ("an update handler", "is cancelled", "released"),
    ("an update handler", "leaves a failed thread", "released"),
    ("a signal handler", "returns", "kept"),
    ("a bare task in the run method", "returns", "kept"),
    ("a bare task in the run method", "fails", "released"),
    ("a bare task in the run method", "is cancelled", "released"),
    ("a bare task in the handler", "returns", "kept"),
    ("a bare task in the handler", "fails", "released"),
    ("a task that starts after its handler", "returns", "kept"),
    ("a task that waits beyond its handler", "returns", "kept"),
    ("a spawned thread", "returns", "released"),
    ("a spawned thread", "fails", "released"),
    ("a go thread", "returns", "released"),
    ("a bare task in a spawned thread", "returns", "released"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("taker", "then", "expected"), OWNERS)
async def test_a_lease_outlives_its_taker_or_its_next_use_raises(
    runner, mutex, taker, then, expected
):
    async with runner.running(Entity, taker, then, workflow_runner=support.LIGHT_RUNNER) as handle:
        if taker == "a signal handler":
            await handle.signal(Entity.by_signal, args=[taker, then])
        elif taker.endswith("handler"):
            await asyncio.wait([asyncio.ensure_future(by_update(handle, taker, then))])
        how = "block" if taker == "a signal handler" else "unlock"
        giving_back = handle.execute_update(Entity.give_back, how)
        assert await runner.temporal.unless_task_fails(giving_back) == expected
        await mutex.until(0, 0)


async def by_update(handle, taker, then):
    with suppress(Exception):
        await handle.execute_update(Entity.by_update, args=[taker, then])


@pytest.mark.parametrize("end", ["cancel", "revoke"])
async def test_a_lease_that_a_handler_left_ends_with_the_run_and_the_run_with_its_loss(
    runner, mutex, end
):
    async with runner.running(Entity, "an update handler", "returns") as handle:
        await handle.execute_update(Entity.by_update, args=["an update handler", "returns"])
        await mutex.until(1, 0)
        await (handle.cancel() if end == "cancel" else revoke(mutex))
        error = await runner.error(handle)
        assert end == "cancel" or error.type == "LockLostError"
        await mutex.until(0, 0)


async def test_a_second_handler_waits_for_the_lease_that_the_first_left(runner, mutex):
    args = ["an update handler", "returns"]
    async with runner.running(Entity, *args) as handle:
        await handle.execute_update(Entity.by_update, args=args)
        second = asyncio.ensure_future(handle.execute_update(Entity.by_update, args=args))
        await mutex.until(1, 1)
        await handle.execute_update(Entity.give_back, "unlock")
        await second
        await mutex.until(1, 0)


@thread
async def relocks(nesting: list[str]) -> str:
    """Go down through ``nesting``, and then ask for the lock."""
    match nesting:
        case ["task", *rest]:
            return await asyncio.create_task(relocks(rest))
        case ["thread", *rest]:
            return await spawn(relocks, rest)
        case ["child thread", *rest]:
            return await spawn(relocks, rest, placement=ChildWorkflow())
        case ["plain child", *rest]:
            id = f"{support.own_name()}-{workflow.uuid4()}"
            return await workflow.execute_child_workflow(relocks.workflow.run, rest, id=id)
    assert await support.mutex().try_lock("r", 60) is None
    with pytest.raises(RuntimeError) as refusal:
        await Terms().take()
    return str(refusal.value)


@thread
async def holds_round(block: bool, nestings: list[list[str]]) -> list[str]:
    async def each():
        return [await relocks(nesting) for nesting in nestings]

    lease = await Terms().take()
    if not block:
        return await each()
    async with lease:
        return await each()


@pytest.mark.parametrize("block", [True, False])
async def test_locking_what_an_ancestor_holds_is_an_error_at_any_depth(runner, block):
    kinds = ["task", "thread", "child thread", "plain child"]
    nestings = [[], *([kind] for kind in kinds), kinds, kinds[::-1]]
    errors = await runner.run(holds_round, block, nestings, workflow_runner=support.LIGHT_RUNNER)
    assert ["already holds it" in error for error in errors] == [True] * len(nestings)


@thread
async def takes_turns_without_blocks() -> None:
    async def turn(name):
        lease = await Terms().take()
        await note(name)
        await lease.unlock()

    await asyncio.gather(*map(turn, "abc"))


async def test_a_task_may_wait_for_a_lease_that_it_was_not_started_under(runner):
    await runner.run(takes_turns_without_blocks)
    assert runner.trace == ["a", "b", "c"]


@thread
async def forgets_to_await() -> None:
    support.mutex().lock("r", 60)
    await note("unlocked")


async def test_a_request_that_is_dropped_unawaited_is_refused(runner):
    assert "never awaited" in str(await runner.bug(forgets_to_await))
    assert runner.trace == []
    with pytest.raises(TypeError, match="never awaited"):
        Mutex("m", client=runner.client).lock("r", 60)


def test_a_request_that_is_kept_and_never_awaited_gives_a_warning():
    kept = [Mutex("m").lock("r", 60)]
    with pytest.warns(RuntimeWarning, match="never awaited"):
        kept.clear()
        gc.collect()
