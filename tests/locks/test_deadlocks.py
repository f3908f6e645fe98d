"""Deadlocks among workflows, activities and scripts, and waits that only look like one."""

import asyncio
from contextlib import AsyncExitStack, suppress
from functools import partial

import pytest
from temporalio import activity, workflow
from temporalio.exceptions import ActivityError, ChildWorkflowError

from temporal_threads import (
    ChildWorkflow,
    DeadlockError,
    Mutex,
    ResourcePool,
    ThreadFailedError,
    continue_as_new,
    go,
    scope,
    spawn,
    thread,
    wait_all,
    wait_any,
)
from temporal_threads.locks.server import deadlocks
from temporal_threads.locks.status.callers import CallerReader
from temporal_threads.locks.status.cycles import find_cycle
from tests.locks.deadlock_support import hold_back_searches, nests, waiting
from tests.locks.support import Lock, reset, signals, take
from tests.support import MINUTE, forever, gate, mutex, note, own_name, until, where

pytestmark = pytest.mark.tuning(deadlock_search_seconds=0.3)

A, B, C = ({"resource": name} for name in "abc")


@pytest.fixture
def held_back(monkeypatch):
    return hold_back_searches(monkeypatch)


async def start(runner, name, *steps, program=nests):
    """Start a caller, and wait until it has its first lock."""
    handle = await runner.start(program, name, list(steps))
    await runner.seen(f"{name} 1")
    return handle


async def ask(runner, handle, name, resource, kind="mutex"):
    """Let a caller go on to its second lock, and wait until it queues there."""
    runner.open(f"{name} 1")
    await waiting(Lock(runner, kind, resource), handle)


async def results(runner, *handles):
    return await asyncio.gather(*map(runner.result, handles))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mutex", "semaphore", "pool"])
async def test_the_latest_request_of_a_cycle_gives_up(replaying_runner, lab, kind):
    runner = replaying_runner
    a, b = {"kind": kind, **A}, {"kind": kind, **B}
    for name in "ab" * (kind == "pool"):
        await ResourcePool(runner.temporal.task_queue, name, client=runner.client).add(name)
    async with runner.worker(nests):
        first, second = await start(runner, "x", a, b), await start(runner, "y", b, a)
        await ask(runner, first, "x", "b", kind)
        runner.open("y 1")
        done, cycle = await results(runner, first, second)
    own, held = runner.temporal.task_queue, "mutex" if kind == "pool" else kind
    assert done == []
    assert cycle == [
        f"workflow {second.id} waits for {kind}:{own}:a while holding {held}:{own}:b",
        f"workflow {first.id} waits for {kind}:{own}:b while holding {held}:{own}:a",
    ]


async def test_the_least_urgent_request_gives_up_and_not_one_that_is_only_behind(runner, lab):
    async with runner.worker(nests):
        x = await start(runner, "x", A, {**B, "priority": 4})
        y = await start(runner, "y", B, A)
        behind = await start(runner, "z", C, {**A, "priority": 5})
        await ask(runner, behind, "z", "a")
        await ask(runner, x, "x", "b")
        runner.open("y 1")
        assert list(map(len, await results(runner, x, y, behind))) == [2, 0, 0]


async def test_a_reader_behind_a_writer_that_holds_nothing(runner, lab):
    reads = {**A, "shared": True}
    async with runner.worker(nests):
        x, y = await start(runner, "x", reads, B), await start(runner, "y", B, reads)
        writer = await runner.start(nests, "w", [A])
        await waiting(Lock(runner, resource="a"), writer)
        await ask(runner, x, "x", "b")
        runner.open("y 1")
        done, cycle, written = await results(runner, x, y, writer)
    assert done == written == []
    assert cycle[1].startswith(f"workflow {writer.id} waits") and len(cycle) == 3


async def test_a_reader_behind_a_writer_that_will_give_up_is_in_no_cycle(runner, lab):
    reads = {**A, "shared": True}
    async with runner.worker(nests):
        x, y = await start(runner, "x", reads, B), await start(runner, "y", B, reads)
        writer = await runner.start(nests, "w", [{**A, "wait_timeout": 600}])
        await waiting(Lock(runner, resource="a"), writer)
        await ask(runner, x, "x", "b")
        await ask(runner, y, "y", "a")
        assert await find_cycle(runner.client, Lock(runner, resource="a").id) is None
        await writer.cancel()
        assert await results(runner, x, y) == [[], []]


async def test_a_reader_behind_a_pool_that_queues_for_the_member(runner, lab):
    await lab.pool.add("a")
    reads = {**A, "shared": True}
    async with runner.worker(nests):
        x, y = await start(runner, "x", reads, B), await start(runner, "y", B, reads)
        of_pool = await runner.start(nests, "w", [{"kind": "pool"}])
        await Lock(runner, resource="a").until(1, 1)
        await ask(runner, x, "x", "b")
        runner.open("y 1")
        assert list(map(len, await results(runner, x, y, of_pool))) == [0, 3, 0]


async def test_a_single_behind_a_group_that_has_reserved_its_member(runner, lab):
    for name in ("phone", "host"):
        await lab.pool.add(name, labels={"is": name})
    phone, host = ({"kind": "pool", "labels": {"is": name}} for name in ("phone", "host"))
    async with runner.worker(nests):
        x = await start(runner, "x", host, phone)
        group = await runner.start(nests, "g", [{"all": [phone["labels"], host["labels"]]}])
        await Lock(runner, "pool").until(1, 2)
        runner.open("x 1")
        assert list(map(len, await results(runner, x, group))) == [2, 0]


@pytest.fixture
def searches(monkeypatch):
    """Lists the lock of each search that has ended."""
    ended, search = [], deadlocks._LockWatch._search

    async def counted(watch):
        await search(watch)
        ended.append(watch.lock_id)

    monkeypatch.setattr(deadlocks._LockWatch, "_search", counted)
    return ended


async def searched(searches, lock):
    async def has_ended():
        return lock.id in searches

    await until(has_ended)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["drain", "remove", "resize", "urgent"])
async def test_a_change_at_the_lock_can_close_a_cycle(runner, lab, searches, change):
    """Until the change, the second request waits for a holder that is still working."""
    is_pool = change in ("drain", "remove")
    step = {"kind": "pool"} if is_pool else {"permits": 2}
    lock = Lock(runner, "pool" if is_pool else "semaphore")
    if is_pool:
        await lab.pool.add_all(["1", "2"])
    async with runner.worker(nests):
        working, x = await start(runner, "w", step, C), await start(runner, "x", step, step)
        await ask(runner, x, "x", "r", lock.kind)
        await searched(searches, lock)
        assert await find_cycle(runner.client, lock.id) is None
        if is_pool:
            (member,) = (t.member for t in (await lock.state()).holders if t.workflow_id != x.id)
            await getattr(lab.pool, change)(member)
        elif change == "resize":
            await lab.semaphore.resize("r", permits=1)
        else:
            urgent = await runner.start(nests, "u", [{**step, "count": 2, "priority": 1}])
        assert len(await runner.result(x)) == (2 if change == "urgent" else 1)
        runner.open("w 1")
        await results(runner, working, *[urgent] if change == "urgent" else [])


async def test_a_request_that_no_member_matches_waits_for_an_operator(runner, lab):
    await lab.pool.add("1")
    async with runner.worker(nests):
        x = await start(runner, "x", {"kind": "pool"}, {"kind": "pool", "labels": {"os": "new"}})
        await ask(runner, x, "x", "r", "pool")
        assert await find_cycle(runner.client, Lock(runner, "pool").id) is None
        await lab.pool.add("2", labels={"os": "new"})
        assert await runner.result(x) == []


async def test_a_member_that_is_locked_directly_and_through_its_pool(runner, lab):
    await lab.pool.add_all(["a"])
    member = {"kind": "pool"}
    async with runner.worker(nests):
        for name, steps in (("x", [A, member]), ("y", [member, B])):
            handle = await start(runner, name, *steps)
            if name == "x":
                runner.open("x 1")
                assert len(await runner.result(handle)) == 1
        other = await start(runner, "z", B, A)
        await ask(runner, handle, "y", "b")
        runner.open("z 1")
        assert list(map(len, await results(runner, handle, other))) == [0, 2]


async def test_lock_all_under_another_lock(runner, lab):
    async with runner.worker(nests):
        x, y = await start(runner, "x", B, A), await start(runner, "y", C, {"each": ["a", "b"]})
        await ask(runner, y, "y", "b")
        runner.open("x 1")
        assert list(map(len, await results(runner, x, y))) == [2, 0]


async def test_a_holder_that_was_terminated_is_in_no_cycle(runner, lab, held_back):
    async with runner.worker(nests):
        x, y = await start(runner, "x", {**A, "grace": 3}, B), await start(runner, "y", B, A)
        await ask(runner, x, "x", "b")
        await ask(runner, y, "y", "a")
        assert await find_cycle(runner.client, Lock(runner, resource="a").id)
        await x.terminate()
        assert await find_cycle(runner.client, Lock(runner, resource="a").id) is None
        held_back.set()
        assert await runner.result(y) == []


@pytest.mark.parametrize("fault", ["terminate", "reset", "restart"])
@pytest.mark.tuning(first_repeat_seconds=2)
async def test_a_cycle_is_broken_after_a_fault(runner, lab, held_back, fault):
    lock = Lock(runner, resource="a")
    async with AsyncExitStack() as worker:
        await worker.enter_async_context(runner.worker(nests))
        x, y = await start(runner, "x", A, B), await start(runner, "y", B, A)
        await ask(runner, x, "x", "b")
        await ask(runner, y, "y", "a")
        if fault == "terminate":
            await lock.handle.terminate()
        elif fault == "reset":
            await reset(runner, lock.handle, "workflow_execution_signaled")
        else:
            await worker.aclose()
            await worker.enter_async_context(runner.worker(nests))
        await until(lambda: is_running(lock))
        held_back.set()
        assert list(map(len, await results(runner, x, y))) == [0, 2]


async def is_running(lock):
    return (await lock.handle.describe()).close_time is None


async def test_a_worker_that_stops_hands_its_searches_on(runner, lab, held_back):
    async with runner.worker(nests):
        x, y = await start(runner, "x", A, B), await start(runner, "y", B, A)
        await ask(runner, x, "x", "b")
        await ask(runner, y, "y", "a")
    held_back.set()
    async with runner.worker(nests):
        assert list(map(len, await results(runner, x, y))) == [0, 2]
    # The waiters have not repeated their requests, which would have woken them too.
    assert len(await signals(Lock(runner, resource="a").handle, "request-lock-event")) == 2


@thread
async def waits_twice(name: str) -> None:
    """Wait holding nothing, and then under a lease, with workflow tasks during each wait."""

    async def keep_busy():
        for number in range(6):
            await workflow.sleep(0.2)
            await note(f"{name} {number}")

    async with mutex().lock("outer", 600) if name == "nested" else scope():
        go(keep_busy)
        async with mutex().lock("r", 600):
            pass


async def test_only_a_holder_searches_and_only_once(runner, mutex, searches, monkeypatch):
    asked, caller = [], CallerReader.caller
    monkeypatch.setattr(
        CallerReader, "caller", lambda self, *run: asked.append(run[0]) or caller(self, *run)
    )
    async with runner.worker(waits_twice, nests):
        holder = await start(runner, "h", {}, C)
        plain = await runner.start(waits_twice, "plain")
        await runner.seen("plain 5")
        assert searches == []
        nested = await runner.start(waits_twice, "nested")
        await runner.seen("nested 5")
        await searched(searches, mutex)
        assert (searches, asked) == ([mutex.id], [holder.id])
        runner.open("h 1")
        await results(runner, holder, plain, nested)


# How the holder of "a" comes to wait for "b", while a rival holds "b" and waits for "a".


def child_id():
    return f"{workflow.info().workflow_id}/child"


async def takes_b() -> None:
    async with mutex().lock("b", 600):
        pass


@thread
async def child_takes_b() -> None:
    await takes_b()


@thread
async def grandchild_takes_b() -> None:
    await workflow.execute_child_workflow(child_takes_b.workflow.run, id=child_id())


@activity.defn
async def activity_takes_b(namespace: str) -> None:
    async with Mutex(namespace, client=activity.client()).lock("b", 600):
        pass


async def unlocks(lease) -> None:
    await gate("work")
    await lease.unlock()


async def keeps(lease) -> None:
    await lease.extend(60)
    await forever()


async def in_block(how: str) -> None:
    match how:
        case "join":
            await spawn(takes_b)
        case "end of block":
            spawn(takes_b)
        case "wait_all":
            await wait_all(spawn(takes_b), spawn(note, "other"))
        case "gather":
            await asyncio.gather(takes_b(), note("other"))
        case "task group":
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(takes_b())
        case "shield":
            await asyncio.shield(takes_b())
        case "wait":
            (ended,), _ = await workflow.wait([asyncio.create_task(takes_b())])
            ended.result()
        case "as completed":
            for ended in workflow.as_completed([takes_b(), note("other")]):
                await ended
        case "first to complete":
            await next(workflow.as_completed([takes_b(), gate("work")]))
        case "child thread":
            await spawn(child_takes_b, placement=ChildWorkflow())
        case "grandchild":
            await workflow.execute_child_workflow(grandchild_takes_b.workflow.run, id=child_id())
        case "unawaited child":
            await workflow.start_child_workflow(child_takes_b.workflow.run, id=child_id())
        case "activity":
            await workflow.execute_activity(
                activity_takes_b, own_name(), start_to_close_timeout=MINUTE
            )
        case "go":
            go(takes_b)
            await gate("work")
        case "spawn and work":
            taker = spawn(takes_b)
            await gate("work")
            taker.cancel()
        case "bare task":
            task = asyncio.create_task(takes_b())
            await gate("work")
            task.cancel()
        case "wait_any":
            await wait_any(spawn(takes_b), spawn(gate, "work"))
        case "first completed":
            tasks = [asyncio.create_task(each) for each in (takes_b(), gate("work"))]
            await workflow.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        case "scope timeout":
            async with scope(timeout=600):
                spawn(takes_b)
        case "timeout":
            async with asyncio.timeout(600):
                await takes_b()
        case "wait_for":
            await asyncio.wait_for(takes_b(), 600)
        case "timed child":
            async with scope(timeout=600):
                await spawn(child_takes_b, placement=ChildWorkflow())
        case "wait_timeout":
            await mutex().lock("b", 600, wait_timeout=600)


@thread
async def holds_a(how: str) -> str:
    try:
        if how in ("unlock", "no block", "passed on", "for a handler", "sibling"):
            lease = await mutex().lock("a", 600) if how != "sibling" else None
            if how == "passed on":
                spawn(unlocks, lease)
            elif how == "for a handler":

                async def release() -> None:
                    await lease.unlock()

                workflow.set_signal_handler("release", release)
            elif how == "sibling":
                spawn(nests, "work", [A, C])
            await gate("has a")
            if how == "unlock":
                taker = spawn(takes_b)
                await lease.unlock()
                await taker
            else:
                await takes_b()
        elif how == "timeout above":
            async with scope(timeout=600):
                return await spawn(holds_a, "join", placement=ChildWorkflow())
        elif how.startswith("race above"):
            placement = ChildWorkflow() if how.endswith("child") else None
            job = spawn(holds_a, "join", placement=placement)
            await wait_any(job, spawn(forever))
            return await job
        elif how == "extended by another":
            async with mutex().lock("a", 600) as lease:
                go(keeps, lease)
                await gate("has a")
                await takes_b()
        else:
            async with mutex().lock("a", 600):
                await gate("has a")
                await in_block(how)
    except (DeadlockError, ThreadFailedError, ActivityError, ChildWorkflowError) as error:
        while error.cause is not None:
            error = error.cause
        return error.type
    except ExceptionGroup as group:
        return group.exceptions[0].type
    return "done"


async def cross(runner, how, *, holder_last):
    rival = await start(runner, "rival", B, A)
    holder = await runner.start(holds_a, how)
    await runner.seen("has a", *["work 1"] * (how == "sibling"))
    for is_holder in (not holder_last, holder_last):
        runner.open("has a" if is_holder else "rival 1")
        if is_holder != holder_last:
            await Lock(runner, resource="b" if is_holder else "a").until(1, 1)
    return holder, rival


BLOCKING = ["join", "end of block", "wait_all", "gather", "task group", "shield", "wait"]
BLOCKING += ["child thread", "grandchild", "activity", "unlock", "no block"]
BLOCKING += ["timeout above", "race above", "race above a child", "extended by another"]
BLOCKING += ["as completed"]


@pytest.mark.slow
@pytest.mark.parametrize("how", BLOCKING)
async def test_a_holder_is_blocked_by_what_it_awaits(runner, lab, how):
    async with runner.worker(holds_a, nests, activities=[activity_takes_b]):
        holder, rival = await cross(runner, how, holder_last=True)
        assert await results(runner, holder, rival) == ["DeadlockError", []]


@pytest.mark.parametrize("how", ["unawaited child", "activity"])
async def test_a_rival_finds_the_work_that_blocks_a_holder(runner, lab, how):
    async with runner.worker(holds_a, nests, activities=[activity_takes_b]):
        holder, rival = await cross(runner, how, holder_last=False)
        done, cycle = await results(runner, holder, rival)
    assert done == "done"
    assert cycle[1].startswith("activity" if how == "activity" else "workflow")


WORKING = ["go", "spawn and work", "bare task", "wait_any", "first completed"]
WORKING += ["first to complete", "passed on", "for a handler", "sibling"]
TIMED = ["scope timeout", "timeout", "wait_for", "timed child", "wait_timeout"]


@pytest.mark.slow
@pytest.mark.parametrize("how", WORKING + TIMED)
async def test_a_holder_that_can_go_on_is_not_blocked(runner, lab, how):
    async with runner.worker(holds_a, nests):
        holder, rival = await cross(runner, how, holder_last=True)
        await Lock(runner, resource="b").until(1, 1)
        assert await find_cycle(runner.client, Lock(runner, resource="b").id) is None
        runner.open("work", "work 1")
        if how == "for a handler":
            await holder.signal("release")
        if how in TIMED:
            await holder.cancel()
        else:
            assert await runner.result(holder) == "done"
        assert await runner.result(rival) == []


@thread
async def joins_late(placement: str) -> str:
    async with mutex().lock("a", 600):
        taker = spawn(child_takes_b, placement=where(placement))
        await gate("work")
        with pytest.raises(ThreadFailedError) as failure:
            await taker
    error = failure.value.cause
    assert isinstance(error, DeadlockError) and error.cycle[0] in error.message
    return f"{error.resource} {error.non_retryable}"


async def test_a_cycle_closes_when_the_holder_begins_to_wait(runner, lab, searches, placement):
    async with runner.worker(joins_late, nests):
        rival = await start(runner, "rival", B, {**A, "priority": 1})
        holder = await runner.start(joins_late, placement)
        await Lock(runner, resource="b").until(1, 1)
        await ask(runner, rival, "rival", "a")
        await searched(searches, Lock(runner, resource="a"))
        if placement == "child":
            await searched(searches, Lock(runner, resource="b"))
        runner.open("work")
        # A retry of the child would ask again under the same lease.
        assert await results(runner, holder, rival) == [f"b {placement == 'child'}", []]


@thread
async def crosses_itself(kind: str) -> list[int]:
    """Two threads take two locks in opposite orders."""
    for name in "ab" * (kind == "pool"):
        await ResourcePool(own_name(), name).add(name)
    holding = []

    async def both(first, second):
        with suppress(DeadlockError):
            async with take(kind, 3600, resource=first):
                holding.append(first)
                await workflow.wait_condition(lambda: len(holding) == 2)
                async with take(kind, 3600, resource=second):
                    return 0
        return 1

    return sorted(await wait_all(spawn(both, "a", "b"), spawn(both, "b", "a")))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mutex", "semaphore", "pool"])
@pytest.mark.parametrize(
    "server", ["real", pytest.param("skipping", marks=pytest.mark.temporal(time_skipping=True))]
)
@pytest.mark.tuning(deadlock_search_seconds=3600)
async def test_a_cycle_within_one_run_is_broken_at_once(runner, kind, server):
    assert await runner.run(crosses_itself, kind) == [0, 1]


@thread
async def crosses_itself_among_many() -> list[int]:
    for _ in range(300):
        go(forever)
    return await crosses_itself("mutex")


async def test_a_run_with_very_many_threads_is_reviewed_by_a_query(replaying_runner):
    assert await replaying_runner.run(crosses_itself_among_many) == [0, 1]


@thread
async def asks_for_r(kind: str) -> str:
    await gate("child may ask")
    try:
        async with take(kind):
            return "granted"
    except DeadlockError as error:
        await note(type(error).__name__)
        return "refused"


@thread
async def carries(kind: str, placement: str, token: int = 0) -> bool:
    if not token:
        spawn(asks_for_r, kind, placement=where(placement))
    async with take(kind, carry=True) as lease:
        if not token:
            await gate("may continue")
            await continue_as_new(lambda: [kind, placement, lease.token])
    return lease.token == token


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "placement"), [("mutex", "child"), ("pool", "task")])
@pytest.mark.parametrize("asks", ["before", "after"])
async def test_a_wait_for_a_carried_lease_does_not_hold_up_continue_as_new(
    runner, lab, searches, kind, placement, asks
):
    lock = await Lock(runner, kind).prepare()
    async with runner.running(carries, kind, placement) as handle:
        await runner.seen("may continue", "child may ask")
        if asks == "before":
            runner.open("child may ask")
            await lock.until(1, 1)
        runner.open("may continue")
        if asks == "after":
            await searched(searches, lock)
            runner.open("child may ask")
        assert await runner.result(handle)
    assert "DeadlockError" in runner.trace


# Scripts.


async def script(first, second, holds, may_go_on):
    async with first():
        holds.set()
        await may_go_on.wait()
        try:
            async with second():
                return []
        except DeadlockError as error:
            return error.cycle


async def test_a_script_and_a_workflow(runner, lab):
    holds, may_go_on = asyncio.Event(), asyncio.Event()
    locks = (partial(lab.mutex.lock, name, 600) for name in "ab")
    task = asyncio.create_task(script(*locks, holds, may_go_on))
    async with runner.worker(nests):
        await holds.wait()
        rival = await start(runner, "rival", B, A)
        await ask(runner, rival, "rival", "a")
        may_go_on.set()
        cycle = await task
        assert await runner.result(rival) == []
    assert cycle[0].startswith(f"process {runner.client.identity} waits for mutex:")


@pytest.mark.tuning(deadlock_search_seconds=3600)
async def test_a_script_that_holds_a_member_and_asks_for_a_group_with_it(runner, lab):
    await lab.pool.add_all(["1", "2"])
    may_go_on = asyncio.Event()
    may_go_on.set()
    locks = partial(lab.pool.acquire, 600), partial(lab.pool.acquire_all, [{}, {}], 600)
    assert len(await asyncio.create_task(script(*locks, may_go_on, may_go_on))) == 1
    await Lock(runner, "pool").until(0, 0)


@pytest.mark.tuning(heartbeat_timeout_seconds=4)
@pytest.mark.parametrize("how", ["kept", "passed on", "timeout"])
async def test_a_script_is_blocked_only_if_nothing_else_would_release(runner, lab, held_back, how):
    await lab.pool.add("1")
    pool, leases, may_unlock = Lock(runner, "pool"), asyncio.Queue(), asyncio.Event()

    async def consume():
        lease = await leases.get()
        await may_unlock.wait()
        await lease.unlock()

    async def produce():
        lease = await lab.pool.acquire(600)
        if how == "passed on":
            leases.put_nowait(lease)
        async with asyncio.timeout(600 if how == "timeout" else None):
            await lab.pool.acquire(600, grace=0)

    async def has_told():
        (ticket,) = (await pool.until(1, 1)).waiters
        reader = CallerReader(runner.client, 30)
        return await reader.caller(ticket.workflow_id)

    tasks = [asyncio.create_task(each()) for each in (consume, produce)]
    said = (await until(has_told)).said
    assert any(wait.leases for wait in said.waits) == (how == "kept")
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_a_script_finds_its_own_deadlock_before_the_server_lists_it(runner, lab, monkeypatch):
    async def nothing_yet(*_):
        return []

    monkeypatch.setattr(CallerReader, "_list", nothing_yet)
    await lab.pool.add("1")
    may_go_on = asyncio.Event()
    may_go_on.set()
    locks = [partial(lab.pool.acquire, 600)] * 2
    assert len(await asyncio.create_task(script(*locks, may_go_on, may_go_on))) == 1
