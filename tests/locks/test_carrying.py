"""Leases that are carried over continue-as-new."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, CancelledError

from temporal_threads import (
    Limits,
    LockError,
    LockLostError,
    Mutex,
    ResourcePool,
    Semaphore,
    ThreadFailedError,
    continue_as_new,
    go,
    spawn,
    thread,
)
from temporal_threads.cli.lock_text import UNCLAIMED_HINT, status_text
from temporal_threads.locks.protocol import (
    CARRY_VERSION,
    CUSTODY_SIGNAL,
    RELEASE_SIGNAL,
    Address,
    decode,
)
from temporal_threads.locks.status.reader import LockReader
from temporal_threads.locks.status.summary import status_of
from temporal_threads.observe.collect.queries import RunQuerier
from temporal_threads.observe.collect.timeline import gather_timeline
from temporal_threads.proto.locks_pb2 import Custody, Release, Start
from temporal_threads.runtime.tuning import Tuning
from tests.locks.support import Lock, holder, reset, revoke, signals, take
from tests.locks.variants import also_for
from tests.resets import completed_tasks, reset_to
from tests.support import MINUTE, events, forever, gate, note, own_name, stretched, until, where


@dataclass
class Plan:
    """What a ``Carrier`` does, and the tokens and deadlines that its runs have seen."""

    kind: str = "mutex"
    runs: int = 2
    block: bool = True
    ours: bool = True
    """Whether to use the library's ``continue_as_new``."""
    unlock_timeout: float | None = 600
    grace: float = 600
    gates: list[str] = field(default_factory=list)
    """Where to stop: run 1 has "before 1" ahead of its call, and "in 1" under the lease."""
    next_queue: str | None = None
    seen: list[list[float]] = field(default_factory=list)

    def take(self):
        return take(self.kind, self.unlock_timeout, grace=self.grace, carry=True)

    async def step(self, name):
        await (gate if name in self.gates else note)(name)


async def carry_on(plan):
    number = len(plan.seen) + 1
    if f"before {number}" in plan.gates:
        await gate(f"before {number}")
    try:
        async with AsyncExitStack() as stack:
            lease = await (stack.enter_async_context(plan.take()) if plan.block else plan.take())
            plan.seen.append([lease.token, (lease.deadline and lease.deadline.timestamp()) or 0])
            await plan.step(f"in {number}")
            if number < plan.runs and plan.ours:
                await continue_as_new(lambda: [plan], task_queue=plan.next_queue)
            elif number < plan.runs:
                workflow.continue_as_new(plan, task_queue=plan.next_queue)
    except LockLostError as error:
        return f"run {number}: {error.message.partition('is lost: ')[2]}"
    return plan.seen


@workflow.defn
class Carrier:
    @workflow.run
    async def run(self, plan: Plan) -> list[list[float]] | str:
        return await carry_on(plan)


def run_of(runner, handle, run_id):
    return runner.client.get_workflow_handle(handle.id, run_id=run_id)


async def custody_is(lock, stage):
    async def reached():
        state = await lock.state()
        return state and any(t.custody.number and t.custody.stage == stage for t in state.holders)

    await lock.runner.temporal.unless_task_fails(until(reached))


async def between_runs(runner, lock, **plan):
    """Start a carrier whose second run has no worker yet. Give its handle, and that run's queue."""
    queue = f"{runner.temporal.task_queue}-next"
    handle = await runner.start(Carrier, Plan(lock.kind, next_queue=queue, **plan))

    async def has_continued():
        return (await handle.describe()).task_queue == queue

    await runner.temporal.unless_task_fails(until(has_continued))
    return handle, queue


async def probed(calls, lock, workflow_id):
    """Wait until the lock has looked at its holder's closed run, and at the one that followed."""
    await calls.described(workflow_id, 2)
    await lock.state()


@pytest.mark.slow
@pytest.mark.parametrize(("block", "ours"), [(True, True), (False, False)])
async def test_a_lease_keeps_its_token_and_deadline_and_nobody_gets_in_between(
    runner, lock, block, ours
):
    async with runner.worker(Carrier, holder):
        plan = Plan(lock.kind, runs=5, block=block, ours=ours, gates=["in 1"])
        carrier = await runner.start(Carrier, plan)
        await runner.seen("in 1")
        rival = await lock.awaited_by(holder, "rival")
        runner.open("in 1", "rival")
        seen = await runner.result(carrier)
        assert seen == [seen[0]] * 5
        assert await runner.result(rival) > seen[0][0]
    assert runner.trace == [*(f"in {n}" for n in range(1, 6)), "rival", "rival leaves"]


@pytest.mark.parametrize(("block", "ours"), [(True, False), (False, True)])
async def test_a_lease_is_carried_with_the_cache_off(replaying_runner, block, ours):
    seen = await replaying_runner.run(Carrier, Plan(runs=3, block=block, ours=ours))
    assert seen == [seen[0]] * 3


async def test_the_next_run_gets_the_lease_with_no_answer_from_the_lock(runner):
    mutex = Lock(runner)
    async with runner.worker(Carrier):
        carrier, queue = await between_runs(runner, mutex, gates=["in 2"])
        async with runner.worker(Carrier, task_queue=queue):
            await runner.seen("in 2")
            assert not await events(run_of(runner, carrier, None), "workflow_execution_signaled")
            runner.open("in 2")
            await runner.result(carrier)


@pytest.mark.slow
async def test_the_watcher_and_the_probe_follow_a_holder_to_its_next_run(runner, lock, calls):
    async with runner.worker(Carrier, holder):
        carrier, _ = await between_runs(runner, lock, grace=0)
        assert await refused(lock)
        await probed(calls, lock, carrier.id)
        await lock.awaited_by(holder, "rival")
        await calls.described(carrier.id, 2)
        [ticket] = (await lock.state()).holders
        assert (ticket.workflow_id, ticket.free_at_ms) == (carrier.id, 0)
        await run_of(runner, carrier, None).terminate()
        await runner.seen("rival")
        runner.open("rival")


async def refused(lock):
    with suppress(LockError):
        await (await lock.take(wait_timeout=0)).unlock()
        return False
    return True


async def test_the_probe_finds_a_holder_that_was_terminated_between_its_runs(runner, mutex):
    async with runner.worker(Carrier):
        carrier, _ = await between_runs(runner, mutex, grace=0)
        await run_of(runner, carrier, None).terminate()
        assert await refused(mutex)
        await mutex.until(0, 0)


@pytest.mark.slow
@also_for("lock_all", "acquire_all")
async def test_a_revoke_between_the_runs_is_raised_by_the_call(runner, lock):
    async with runner.worker(Carrier):
        carrier, queue = await between_runs(runner, lock)
        await revoke(lock)
        await until(lambda: signals(run_of(runner, carrier, None), "lock-notice-event"))
        async with runner.worker(Carrier, task_queue=queue):
            assert await runner.result(carrier) == "run 2: the operator said so"
    await lock.until(0, 0)
    assert runner.trace == ["in 1"]


async def test_a_deadline_that_passes_before_the_call_is_raised_by_it(runner, mutex):
    async with runner.running(
        Carrier, Plan(unlock_timeout=stretched(3), gates=["before 2"])
    ) as carrier:
        await runner.seen("before 2")
        await mutex.until(0, 0)
        runner.open("before 2")
        assert await runner.result(carrier) == "run 2: its unlock_timeout passed"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["terminate", "reset"])
@also_for("reader", "count", "lock_all", "acquire_all")
async def test_a_lock_that_is_stopped_between_the_runs_keeps_the_lease(runner, lock, calls, fault):
    async with runner.worker(Carrier, holder):
        carrier, queue = await between_runs(runner, lock, runs=3, grace=0)
        if fault == "terminate":
            await lock.handle.terminate()
        else:
            await reset(runner, lock.handle, "workflow_execution_started")
        await lock.awaited_by(holder, "rival")
        await probed(calls, lock, carrier.id)
        runner.open("rival")
        async with runner.worker(Carrier, task_queue=queue):
            seen = await runner.result(carrier)
            await runner.seen("rival leaves")
    assert seen == [seen[0]] * 3
    assert runner.trace[:4] == ["in 1", "in 2", "in 3", "rival"]


async def test_the_hand_over_starts_a_lock_that_was_terminated(runner, mutex):
    async with runner.running(Carrier, Plan(gates=["in 1", "in 2"])) as carrier:
        await runner.seen("in 1")
        await mutex.handle.terminate()
        runner.open("in 1")
        await custody_is(mutex, Custody.CLAIMED)
        await revoke(mutex)
        await until(lambda: signals(run_of(runner, carrier, None), "lock-notice-event"))
        runner.open("in 2")
        assert await runner.result(carrier) == "run 2: the operator said so"


@pytest.mark.parametrize("task", [0, 1])
async def test_a_run_that_is_reset_has_lost_the_lease_and_cannot_release_it(runner, mutex, task):
    async with runner.running(Carrier, Plan(runs=3, gates=["before 3"])) as carrier:
        await runner.seen("before 3")
        [started] = await events(run_of(runner, carrier, None), "workflow_execution_started")
        second = await run_of(runner, carrier, started.continued_execution_run_id).fetch_history()
        point = completed_tasks(second.events)[task]
        again = await reset_to(runner.client, carrier.id, point, started.continued_execution_run_id)
        assert await runner.result(again) == "run 2: its workflow was reset"
    # The grace period has to pass, as the run that the reset ended may have left work running.
    assert len((await mutex.state()).holders) == 1
    assert "in 3" not in runner.trace


async def test_a_run_that_is_reset_as_it_hands_over_carries_only_the_loss(runner, mutex):
    async with runner.running(Carrier, Plan(runs=3, gates=["before 3"])) as carrier:
        await runner.seen("before 3")
        [started] = await events(run_of(runner, carrier, None), "workflow_execution_started")
        run_id = started.continued_execution_run_id
        second = await run_of(runner, carrier, run_id).fetch_history()
        await reset_to(runner.client, carrier.id, completed_tasks(second.events)[-1], run_id)
        runner.open("before 3")
        outcome = await runner.result(run_of(runner, carrier, None))
    assert outcome == "run 3: its workflow was reset"
    assert len((await mutex.state()).holders) == 1


async def test_a_lease_that_is_taken_after_a_reset_is_carried(runner, mutex):
    plan = Plan(grace=0, gates=["before 1", "before 2"])
    async with runner.worker(Carrier):
        first = await runner.start(Carrier, plan)
        await runner.seen("before 1")
        again = await reset(runner, first, "workflow_execution_started")
        runner.open("before 1")
        await custody_is(mutex, Custody.UNCLAIMED)
        assert await custody_runs(mutex) == [again.run_id, (await first.describe()).run_id]
        runner.open("before 2")
        seen = await runner.result(again)
    assert seen == [seen[0]] * 2


async def custody_runs(lock):
    """Give the run that each custody message has named."""
    received = await signals(lock.handle, CUSTODY_SIGNAL)
    return [decode(each.input.payloads[0], Custody).run_id for each in received]


async def test_a_lock_that_continues_as_new_between_the_runs_keeps_the_lease(runner, lock):
    async with runner.worker(Carrier):
        carrier, queue = await between_runs(runner, lock, grace=0)
        # A lock continues as new once it has recovered from a reset.
        run = await reset(runner, lock.handle, "workflow_execution_started")
        await until(lambda: events(run, "workflow_execution_continued_as_new"))
        [started] = await events(lock.handle, "workflow_execution_started")
        start = decode(started.input.payloads[-1], Start)
        assert start.version == CARRY_VERSION
        assert start.state.holders[0].custody.stage == Custody.HANDED_OVER
        async with runner.worker(Carrier, task_queue=queue):
            seen = await runner.result(carrier)
    assert seen == [seen[0]] * 2


@workflow.defn
class Script:
    """Carries a lease on "r" once. ``first`` and ``second`` name what each run does besides."""

    @workflow.run
    async def run(self, first: str, second: str, kind: str = "mutex") -> str:
        self.kind, self.second = kind, second
        return await getattr(self, first)()

    def take(self, unlock_timeout=600, **options):
        return take(self.kind, unlock_timeout, grace=600, carry=True, **options)

    def go_on(self):
        workflow.continue_as_new(args=[self.second, "", self.kind])

    async def carry(self):
        async with self.take() as lease:
            await note(str(lease.token))
            self.go_on()

    async def note_token(self):
        await note(await self.token())

    async def token(self):
        async with self.take() as lease:
            return str(lease.token)

    async def never_ask(self):
        await gate("second run")
        workflow.continue_as_new(args=["token", "", self.kind])

    async def other_terms(self):
        await self.take(900)

    async def thread_asks(self):
        spawn(plain_holder)
        return "returned"

    async def fail_once(self):
        async with self.take() as lease:
            if workflow.info().attempt == 1:
                raise ApplicationError("try again")
            return str(lease.token)

    async def swallow(self):
        with suppress(workflow.ContinueAsNewError):
            await self.carry()
        await gate("went on")
        return "went on"

    async def fail_in_finally(self):
        try:
            await self.carry()
        finally:
            raise ApplicationError("the clean-up failed")

    async def arguments_fail(self):
        def arguments():
            raise ApplicationError("there are no arguments")

        async with self.take():
            await continue_as_new(arguments)

    async def thread_fails(self):
        async def fail_later():
            await note("thread")
            await gate("thread fails")
            raise ApplicationError("the thread failed")

        spawn(fail_later)
        await self.carry()

    async def thread_lingers(self):
        spawn(forever)
        await self.carry()

    async def lock_in_finally(self):
        try:
            await self.carry()
        finally:
            async with take("mutex", resource="another"):
                await note("another")

    async def rival_thread(self):
        async def rival():
            await gate("threads ask")
            try:
                await plain_holder()
            except LockError as error:
                await note(error.message)

        spawn(rival)
        go(background_rival)
        await self.carry()

    async def extend(self):
        async with self.take() as lease:
            await lease.extend(100)
            await note(str(lease.deadline))
            if self.second:
                self.go_on()
            return "extended"

    async def blocked_activity(self):
        async with take(self.kind, 600, grace=stretched(2), carry=True):
            if self.second:
                self.go_on()
            await workflow.execute_activity("stubborn", start_to_close_timeout=MINUTE)

    async def left_work(self):
        async with self.take():
            with suppress(Exception):
                await workflow.execute_activity(
                    "gate",
                    "timed out",
                    start_to_close_timeout=timedelta(seconds=1),
                    retry_policy=RetryPolicy(maximum_attempts=1),
                )
            self.go_on()


async def plain_holder():
    async with take("mutex"):
        await note("thread has it")


async def background_rival():
    await gate("background asks")
    await plain_holder()


async def test_a_lease_that_is_never_asked_for_is_unclaimed_and_ends_with_that_run(runner, lock):
    async with runner.running(Script, "carry", "never_ask", lock.kind) as handle:
        await custody_is(lock, Custody.UNCLAIMED)
        reader = LockReader(runner.client, runner.temporal.task_queue, tuning=Tuning())
        report = status_of(await reader.read(Address(lock.kind, lock.namespace, "r")))
        assert [each.state for each in report.holders] == ["unclaimed"]
        assert UNCLAIMED_HINT in status_text(report)
        runner.open("second run")
        assert int(await runner.result(handle)) > int(runner.trace[0])


async def test_a_thread_gets_an_unclaimed_lock_once_the_run_method_has_ended(runner):
    assert await runner.run(Script, "carry", "thread_asks") == "returned"
    assert runner.trace[1:] == ["thread has it"]


async def test_asking_on_other_terms_says_which_call_to_make(runner):
    error = await runner.bug(Script, "carry", "other_terms")
    assert "taken with unlock_timeout=600, grace=600, carry=True" in str(error)


async def test_a_retry_inherits_nothing(runner):
    async with runner.worker(Script):
        retries = RetryPolicy(timedelta(milliseconds=10), maximum_attempts=2)
        handle = await runner.start(Script, "carry", "fail_once", retry_policy=retries)
        assert int(await runner.result(handle)) > int(runner.trace[0])


async def test_a_cron_run_inherits_nothing(runner):
    async def has_run_again():
        return len(runner.trace) >= 2

    async with runner.worker(Script):
        handle = await runner.start(Script, "note_token", "", cron_schedule="@every 1s")
        await runner.temporal.unless_task_fails(until(has_run_again))
        await run_of(runner, handle, None).terminate()
    assert int(runner.trace[0]) < int(runner.trace[1])


async def test_the_lease_is_released_if_the_request_is_caught(runner, mutex):
    async with runner.running(Script, "swallow", "token") as handle:
        await runner.seen("went on")
        await mutex.until(0, 0)
        runner.open("went on")
        assert await runner.result(handle) == "went on"


@pytest.mark.parametrize(
    "first", ["fail_in_finally", "arguments_fail", "thread_fails", "thread_lingers"]
)
async def test_the_lease_is_released_if_the_run_ends_instead(runner, mutex, first):
    async with runner.running(Script, first, "token") as handle:
        if first.startswith("thread"):
            await custody_is(mutex, Custody.HANDED_OVER)
        runner.open("thread fails")
        if first == "thread_lingers":
            await handle.cancel()
        error = await runner.error(handle)
    assert isinstance(error, CancelledError) == (first == "thread_lingers")
    assert not (await mutex.state()).holders


async def test_clean_up_code_may_take_other_locks_during_the_hand_over(runner):
    assert await runner.run(Script, "lock_in_finally", "token") == runner.trace[0]


async def test_a_thread_that_waits_for_the_lock_does_not_hang_the_hand_over(runner, mutex):
    async with runner.running(Script, "rival_thread", "token") as handle:
        await custody_is(mutex, Custody.HANDED_OVER)
        # A background thread is left to wait, as the end of the run cancels it.
        runner.open("background asks")
        await mutex.until(1, 1)
        runner.open("threads ask")
        assert await runner.result(handle) in runner.trace
    assert "is carrying it over continue-as-new" in runner.trace[-1]
    assert "thread has it" not in runner.trace


async def test_the_timeline_shows_a_hold_in_each_run(runner):
    async def holds(timeout):
        runs = [await run_of(runner, handle, each).describe() for each in run_ids]
        timeline = await gather_timeline(RunQuerier(runner.client, timeout), runs)
        lanes = [lane for section in timeline.sections for lane in section.lanes.values()]
        return {(b.token, b.outcome) for lane in lanes for b in lane.bars if b.kind == "hold"}

    async with runner.running(Script, "carry", "token") as handle:
        token = int(await runner.result(handle))
        run_ids = [handle.first_execution_run_id, None]
        assert await holds(60) == {(token, "carried"), (token, "released")}
    # With no worker to answer a query, the holds come from the histories.
    assert await holds(0.3) == {(token, "carried"), (token, "released")}


async def test_both_runs_can_extend_the_lease(runner, mutex):
    assert await runner.run(Script, "extend", "extend") == "extended"
    extensions = await signals(mutex.handle, "extend-lock-event")
    deadlines = {int(decode_json(each)["deadline_ms"]) for each in extensions}
    assert max(deadlines) - min(deadlines) == 100_000


def decode_json(signal):
    return json.loads(signal.input.payloads[0].data)


async def test_work_that_may_outlast_one_run_makes_the_next_runs_release_wait(runner, mutex):
    await runner.run(Script, "left_work", "token")
    [release] = await signals(mutex.handle, RELEASE_SIGNAL)
    assert decode(release.input.payloads[0], Release).unquiet


async def test_the_next_runs_activity_is_guarded_and_reported(runner, mutex):
    may_stop = asyncio.Event()

    @activity.defn
    async def stubborn() -> None:
        await runner.add("began")
        with suppress(asyncio.CancelledError):
            await forever()
        await may_stop.wait()

    async def is_reported():
        return (await mutex.state()).holders[0].running

    async with runner.worker(Script, activities=[stubborn]):
        handle = await runner.start(Script, "blocked_activity", "blocked_activity")
        await runner.seen("began")
        await run_of(runner, handle, None).terminate()
        try:
            assert "stubborn" in (await until(is_reported))[0].what
        finally:
            may_stop.set()


@pytest.mark.slow
async def test_the_lock_waits_for_a_blocking_activity_of_the_next_run(runner, lock):
    began, may_stop = threading.Event(), threading.Event()

    @activity.defn(no_thread_cancel_exception=True)
    def stubborn() -> None:
        began.set()
        may_stop.wait()

    async def is_reported():
        return (await lock.state()).holders[0].running

    with ThreadPoolExecutor(1) as executor:
        options = {"activities": [stubborn], "activity_executor": executor}
        async with runner.worker(Script, holder, **options):
            try:
                steps = "blocked_activity", "blocked_activity", lock.kind
                handle = await runner.start(Script, *steps)
                await asyncio.to_thread(began.wait, MINUTE.total_seconds())
                await lock.awaited_by(holder, "rival")
                await run_of(runner, handle, None).terminate()
                assert "stubborn" in (await until(is_reported))[0].what
                assert "rival" not in runner.trace
            finally:
                may_stop.set()
            await runner.seen("rival")
            runner.open("rival")


@workflow.defn
class Many:
    """Takes several leases at once, by each try form too, and gives their names and tokens."""

    @workflow.run
    async def run(self, earlier: list | None) -> list:
        name, pool = own_name(), ResourcePool(own_name(), "bots")
        if earlier is None:
            await pool.add_all(["a", "b", "c"])
        leases = await asyncio.gather(
            Mutex(name).try_lock("lone \ud800", None, carry=True),
            Semaphore(name).try_acquire("s", 600, permits=20, carry=True),
            *(Semaphore(name).acquire("s", 600, permits=20, carry=True) for _ in range(19)),
            pool.try_acquire(600, carry=True),
            pool.acquire(600, carry=True),
            pool.acquire(600, carry=True),
        )
        held = [[ascii(lease.resource), lease.token] for lease in leases]
        if earlier is None:
            await continue_as_new(lambda: [held])
        return [earlier, held]


async def test_equal_calls_get_their_leases_in_order(runner):
    earlier, later = await runner.run(Many, None)
    assert earlier == later


@thread
async def carrying_thread(plan: Plan) -> list[list[float]] | str:
    return await carry_on(plan)


@thread
async def scripted_thread(first: str, second: str, kind: str = "mutex") -> str:
    return await Script().run(first, second, kind)


@workflow.defn
class Parent:
    """Runs a ``Plan``, or the steps of a ``Script``, in a thread, and stays open after that."""

    @workflow.run
    async def run(self, placement: str, plan: Plan | None, steps: list[str]) -> str | list:
        fn, args = (carrying_thread, [plan]) if plan else (scripted_thread, steps)
        try:
            result = await spawn(fn, *args, placement=where(placement))
        except ThreadFailedError:
            result = "failed"
        await gate("thread ended")
        return result


@pytest.mark.slow
@pytest.mark.parametrize(("block", "ours"), [(True, True), (False, False)])
async def test_a_thread_function_carries_its_lease(runner, mutex, placement, block, ours):
    async with runner.worker(Parent, holder):
        plan = Plan(runs=3, block=block, ours=ours, gates=["in 1", "before 3"])
        parent = await runner.start(Parent, placement, plan, [])
        await runner.seen("in 1")
        rival = await mutex.awaited_by(holder, "rival")
        runner.open("in 1")
        await runner.seen("before 3")
        await custody_is(mutex, Custody.UNCLAIMED)
        runner.open("before 3", "rival")
        token = await runner.result(rival)
        runner.open("thread ended")
        seen = await runner.result(parent)
    assert seen == [seen[0]] * 3 and token > seen[0][0]
    assert runner.trace.index("in 3") < runner.trace.index("rival")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "result"),
    [
        (["carry", "thread_asks"], "returned"),
        (["fail_in_finally", "token"], "failed"),
        (["thread_fails", "token"], "failed"),
        (["arguments_fail", "token"], "failed"),
    ],
)
async def test_a_threads_lease_ends_with_it(runner, mutex, placement, steps, result):
    runner.open("thread fails")
    async with runner.running(Parent, placement, None, steps) as parent:
        await runner.seen("thread ended")
        assert not (await mutex.state()).holders
        runner.open("thread ended")
        assert await runner.result(parent) == result


async def test_a_thread_that_catches_its_second_request_releases(runner, mutex, placement):
    async with runner.running(Parent, placement, None, ["carry", "swallow"]) as parent:
        await runner.seen("went on")
        await mutex.until(0, 0)
        runner.open("went on", "thread ended")
        assert await runner.result(parent) == "went on"


async def test_a_thread_turns_away_a_child_that_waits_for_its_lease(runner, mutex, placement):
    async with runner.running(Parent, placement, None, ["rival_thread", "token"]) as parent:
        await custody_is(mutex, Custody.HANDED_OVER if placement == "child" else Custody.UNCLAIMED)
        runner.open("threads ask", "background asks", "thread ended")
        assert await runner.result(parent) in runner.trace
    assert any("is carrying it over continue-as-new" in each for each in runner.trace)


@thread
async def restless() -> None:
    async with take("mutex", grace=600, carry=True):
        workflow.continue_as_new()


@thread
async def runs_restless() -> None:
    await spawn(restless)


@pytest.mark.parametrize("temporal_options", [{"limits": Limits(history_events=400)}], ids=[""])
async def test_a_thread_that_carries_for_ever_is_stopped_before_the_history_is_full(runner, mutex):
    error = await runner.failure(runs_restless)
    assert "LimitError" in repr(error.cause)
    assert not (await mutex.state()).holders


async def carries():
    await take("mutex", carry=True)


@workflow.defn
class Misuses:
    @workflow.run
    async def run(self, in_thread: bool) -> None:
        await (spawn(carries) if in_thread else forever())

    @workflow.signal
    async def carry(self) -> None:
        await carries()


async def test_a_plain_thread_cannot_carry(runner):
    error = await runner.bug(Misuses, True)
    assert "with carry=True, as it cannot continue as new" in str(error)


async def test_a_handler_cannot_carry(runner):
    async with runner.running(Misuses, False) as handle:
        await handle.signal("carry")
        assert "as it cannot continue as new" in str(await runner.temporal.task_failure())


async def test_a_script_or_an_activity_cannot_carry(runner):
    with pytest.raises(TypeError, match="carry=True is for a workflow's run method"):
        await Lock(runner).take(carry=True)
