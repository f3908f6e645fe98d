"""Rate limits on a real server, called from workflows, activities and scripts.

Most limits here gain a token in an hour, so that what is granted does not depend on timing.
"""

import asyncio
import sys
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.client import WorkflowExecutionStatus, WorkflowUpdateFailedError
from temporalio.common import RawValue

from temporal_threads import (
    LimitError,
    LockError,
    LockTimeoutError,
    Mutex,
    RateLimit,
    RateStatus,
    spawn,
    thread,
)
from temporal_threads.client.lookup import plain_client
from temporal_threads.locks.api.rate_limit import describe_rate_limit, rate_limit_from
from temporal_threads.locks.protocol import LAB_VERSION, TAKE_UPDATE, encode
from temporal_threads.locks.protocol.rates import RESERVE_AHEAD_MS
from temporal_threads.locks.server import lock_workflow
from temporal_threads.locks.table import bucket
from temporal_threads.locks.table.policies import rate
from temporal_threads.proto.locks_pb2 import Notice, Rate, Request, TakeAnswers, Takes
from temporal_threads.runtime import wire
from temporal_threads.runtime.waker import WAKE_SIGNAL, Waker
from tests.locks.rate_windows import worst_excess
from tests.locks.support import Lock, signals
from tests.resets import completed_tasks, reset_to
from tests.support import MINUTE, events, gate, own_name, until

pytestmark = pytest.mark.tuning(rate_linger_seconds=0)

HOURLY = {"rate": 1, "per": 3600, "burst": 5}
QUICK = {"rate": 20, "burst": 2}


async def _outcome(limit, count, options):
    """Give the time of the grant in milliseconds, None if there is none, or the error as text."""
    try:
        taken = await (limit.try_take(count) if options == "try" else limit.take(count, **options))
    except (LockError, LimitError) as error:
        return f"{type(error).__name__}: {error.message}"
    assert taken is None or taken.count == count
    return taken and round(taken.granted_at.timestamp() * 1000)


@thread
async def in_workflow(terms: dict, count: int, options: dict | str) -> int | str | None:
    return await _outcome(RateLimit(own_name(), "r", **terms), count, options)


@activity.defn
async def take_tokens(terms: dict, count: int, options: dict | str) -> int | str | None:
    limit = RateLimit(activity.info().task_queue, "r", **terms, client=activity.client())
    return await _outcome(limit, count, options)


@thread
async def in_activity(terms: dict, count: int, options: dict | str) -> int | str | None:
    args = [terms, count, options]
    return await workflow.execute_activity(take_tokens, args=args, start_to_close_timeout=MINUTE)


class Limit(Lock):
    """The test's rate limit, and a way to call it as each kind of caller."""

    def of(self, terms=HOURLY):
        return RateLimit(self.namespace, "r", **terms, client=self.runner.client)

    async def call(self, caller, count=1, terms=HOURLY, **options):
        return await self._call(caller, terms, count, options)

    async def try_as(self, caller, count=1, terms=HOURLY):
        return await self._call(caller, terms, count, "try")

    async def _call(self, caller, terms, count, options):
        if caller == "script":
            return await _outcome(self.of(terms), count, options)
        root = in_workflow if caller == "workflow" else in_activity
        return await self.runner.result(await self.runner.start(root, terms, count, options))

    async def queue(self, caller, count, terms=HOURLY, **options):
        """Start a caller and wait until it waits. Give its workflow's handle, or its task."""
        before = len((await self.state()).waiters)
        if caller == "script":
            started = asyncio.create_task(self.call(caller, count, terms, **options))
        else:
            started = await self.runner.start(in_workflow, terms, count, options)
        await self.until(0, before + 1)
        return started

    async def result(self, started):
        return await (started if isinstance(started, asyncio.Task) else self.runner.result(started))

    async def run_id(self):
        return (await self.handle.describe()).run_id


@pytest.fixture
async def limit(runner):
    async with runner.worker(in_workflow, in_activity, activities=[take_tokens]):
        yield Limit(runner, "rate")


@pytest.fixture(autouse=True)
def scripts_are_never_late(monkeypatch):
    """On a busy machine, a script could otherwise be taken for dead and lose its turn."""
    for module in (bucket, rate):
        monkeypatch.setattr(module, "LATE_MS", 600_000)


@pytest.fixture(params=["workflow", "script"])
def caller(request):
    return request.param


async def cancel(started):
    if isinstance(started, asyncio.Task):
        started.cancel()
        with suppress(asyncio.CancelledError):
            await started
    else:
        await started.cancel()


# What it grants.


async def test_all_callers_share_one_budget_that_starts_full(limit):
    assert isinstance(await limit.call("workflow", 2), int)
    assert isinstance(await limit.call("activity", 1), int)
    assert await limit.try_as("script", 3) is None
    assert isinstance(await limit.try_as("script", 1), int)
    assert isinstance(await limit.try_as("workflow", 1), int)
    for caller in ("workflow", "activity", "script"):
        assert await limit.try_as(caller) is None


async def test_waiting_callers_of_every_kind_are_served_within_the_rate(limit):
    takes = [
        (caller, count) for caller in ("workflow", "activity", "script") for count in (1, 2)
    ] * 3
    times = await asyncio.gather(*(limit.call(caller, count, QUICK) for caller, count in takes))
    grants = [(at_ms, count) for at_ms, (_, count) in zip(times, takes, strict=True)]
    assert worst_excess(grants, **QUICK) <= 0


async def test_a_script_does_not_go_on_before_the_time_of_its_grant(limit):
    slow = limit.of({"rate": 2, "burst": 1})
    await slow.take()
    taken = await slow.take()
    # The server runs on this machine, so the two have one clock.
    assert taken.granted_at <= type(taken.granted_at).now(taken.granted_at.tzinfo)


async def test_a_small_take_does_not_pass_a_large_one_until_that_is_withdrawn(limit, caller):
    await limit.call("script", 2)
    large = await limit.queue(caller, 5)
    assert await limit.try_as("script") is None
    small = [await limit.queue(each, 1) for each in ("workflow", "script")]
    await cancel(large)
    assert [type(await limit.result(each)) for each in small] == [int, int]
    assert (await limit.of().status()).rate.available == 1


async def test_a_more_urgent_take_goes_first(limit, caller):
    await limit.call("script", 2)
    large = await limit.queue("workflow", 5)
    assert isinstance(await limit.call(caller, 1, priority=2), int)
    assert [waiter.workflow_id for waiter in (await limit.of().status()).waiters] == [large.id]


async def test_a_wait_that_times_out_is_withdrawn(limit, caller):
    await limit.call("script", 5)
    for timeout in (0, 0.3):
        assert "LockTimeoutError: the rate limit 'r'" in await limit.call(
            caller, wait_timeout=timeout
        )
    await limit.until(0, 0)


async def test_a_large_waiter_that_has_closed_holds_nobody_back(limit):
    await limit.call("script", 2)
    large = await limit.queue("workflow", 5)
    small = await limit.queue("workflow", 3)
    await large.terminate()
    assert isinstance(await limit.result(small), int)


async def test_the_tokens_of_a_closed_waiter_go_back(limit):
    await limit.call("script", 4)
    first, closed = await limit.queue("workflow", 5), await limit.queue("workflow", 1)
    last = await limit.queue("workflow", 1)
    await closed.terminate()
    await first.cancel()
    assert isinstance(await limit.result(last), int)


@thread
async def leaves_a_take_behind() -> None:
    task = asyncio.create_task(RateLimit(own_name(), "r", **HOURLY).take())
    await gate("waits")
    assert not task.done()


async def test_a_run_that_ends_withdraws_the_take_of_a_bare_task(runner):
    limit = Limit(runner, "rate")
    await limit.call("script", 5)
    async with runner.running(leaves_a_take_behind) as handle:
        await limit.until(0, 1)
        runner.open("waits")
        await runner.result(handle)
        await limit.until(0, 0)


@thread
async def takes_in_threads(count: int) -> list[int]:
    limit = RateLimit(own_name(), "r", **QUICK)
    threads = [spawn(_outcome, limit, 1, {}) for _ in range(count)]
    return [await each for each in threads]


async def test_threads_take_in_order_and_send_no_release(replaying_runner):
    async with replaying_runner.running(takes_in_threads, 6) as handle:
        times = await replaying_runner.result(handle)
    assert times == sorted(times)
    assert worst_excess([(at_ms, 1) for at_ms in times], **QUICK) <= 0
    assert await events(handle, "signal_external_workflow_execution_initiated") == []


# What it refuses.


async def test_other_terms_are_refused_and_equal_ones_are_not(limit, caller):
    await limit.call("script")
    refusal = await limit.call(caller, 1, {**HOURLY, "burst": 6})
    assert (
        "has rate=1, per=3600, burst=6, and it is in use with rate=1, per=3600, burst=5" in refusal
    )
    assert f"terminate the workflow {limit.id!r}" in refusal
    assert isinstance(await limit.call(caller, 1, {"rate": 0.5, "per": 1800, "burst": 5}), int)


@pytest.mark.tuning(max_waiters=1)
async def test_a_full_queue_is_refused(limit, caller):
    await limit.call("script", 5)
    await limit.queue("workflow", 1)
    assert "LimitError: the queue for the rate limit 'r' is full" in await limit.call(caller)


@pytest.mark.parametrize(
    ("terms", "error", "text"),
    [
        ({"rate": 0}, ValueError, "more than zero"),
        ({"rate": float("nan")}, ValueError, "finite"),
        ({"rate": float("inf")}, ValueError, "finite"),
        ({"rate": "5"}, TypeError, "rate must be a number"),
        ({"rate": 2e6}, ValueError, "at most 1,000,000 tokens a second"),
        ({"rate": 1, "per": 0}, ValueError, "per must be more than zero"),
        ({"rate": 1, "burst": 0}, ValueError, "burst must be an integer"),
        ({"rate": 1, "burst": 1.5}, ValueError, "burst must be an integer"),
        ({"rate": 1e-12}, ValueError, "100 years"),
    ],
)
def test_impossible_terms_are_refused(terms, error, text):
    with pytest.raises(error, match=text):
        RateLimit("api", "r", **terms)


@pytest.mark.parametrize(
    ("terms", "burst"),
    [({"rate": 50}, 50), ({"rate": 3}, 3), ({"rate": 0.1}, 1), ({"rate": 90, "per": MINUTE}, 2)],
)
def test_the_default_burst_is_a_second_of_tokens(terms, burst):
    assert RateLimit("api", "r", **terms).burst == burst


async def test_more_than_the_burst_is_refused_before_anything_is_sent():
    with pytest.raises(ValueError, match="6 tokens are more than burst=5"):
        await RateLimit("api", "r", **HOURLY).take(6)
    with pytest.raises(RuntimeError, match="needs a client"):
        await RateLimit("api", "r", **HOURLY).take(5)


async def test_a_rate_limit_is_made_again_from_its_message(runner):
    terms = {"rate": 0.25, "per": timedelta(milliseconds=1500), "burst": 7}
    limit = RateLimit("api", "caf\udce9", **terms, client=runner.client)
    message = describe_rate_limit(limit)
    assert repr(rate_limit_from(wire.decode(wire.encode(message), type(message)), None)) == repr(
        limit
    )


async def update(handle, *ids, **fields):
    terms = Rate(rate=1, per_seconds=3600, burst=5)
    requests = [Request(version=LAB_VERSION, id=id, rate=terms, **fields) for id in ids]
    takes = encode(Takes(version=LAB_VERSION, requests=requests))
    answer = await handle.execute_update(TAKE_UPDATE, takes, result_type=RawValue)
    return [notice.kind for notice in wire.decode(answer, TakeAnswers).notices]


async def test_a_repeated_update_takes_once_and_a_malformed_one_is_rejected(limit):
    await limit.call("script")
    for _ in range(2):
        assert await update(limit.handle, "a", "a", count=3) == [Notice.GRANTED] * 2
    for fields in ({"count": 6}, {"run_id": "r"}, {"carry": True}):
        with pytest.raises(WorkflowUpdateFailedError):
            await update(limit.handle, "b", **fields)
    assert (await limit.of().status()).rate.available == 1


async def test_a_mutex_rejects_the_update(mutex):
    async with Mutex(mutex.namespace, client=mutex.runner.client).lock("r", 60):
        with pytest.raises(WorkflowUpdateFailedError) as failure:
            await update(mutex.handle, "a")
    assert "not a rate limit" in failure.value.cause.message


# From one run to the next.


async def test_the_bucket_and_the_queue_last_through_continue_as_new(limit, monkeypatch):
    monkeypatch.setattr(lock_workflow, "_MAX_UPDATES", 8)
    await limit.call("script", 3)
    waiters = [await limit.queue("workflow", 5), await limit.queue("script", 2)]
    runs = set()
    while len(runs) < 3:
        assert await limit.try_as("script") is None
        runs.add(await limit.run_id())
    await waiters[0].cancel()
    assert isinstance(await limit.result(waiters[1]), int)
    assert await limit.try_as("script") is None


async def test_many_callers_in_a_process_share_updates_through_rollovers(limit, monkeypatch):
    monkeypatch.setattr(lock_workflow, "_MAX_UPDATES", 4)
    plenty = limit.of({**HOURLY, "burst": 1000})

    async def take_three():
        return [await plenty.take() for _ in range(3)]

    await asyncio.gather(*(take_three() for _ in range(300)))
    assert (await plenty.status()).rate.available == 100
    assert (await events(limit.handle, "workflow_execution_started"))[0].continued_execution_run_id


async def stop(limit, how):
    if how == "terminate":
        return await limit.handle.terminate()
    history = await limit.handle.fetch_history()
    task = completed_tasks(history.events)[0 if how == "reset to the start" else -1]
    await reset_to(limit.runner.client, limit.id, task)


@pytest.mark.parametrize("how", ["terminate", "reset", "reset to the start"])
async def test_a_successor_starts_empty(limit, caller, how):
    await limit.call(caller)
    await stop(limit, how)
    assert await limit.try_as(caller) is None
    state = await limit.state()
    assert state.bucket.full_at_ns == (state.bucket.last_grant_ms + 5 * 3_600_000) * 10**6
    assert not state.waiters


@pytest.mark.parametrize("how", ["terminate", "reset"])
async def test_a_successor_keeps_the_waiters_that_had_no_grant(limit, how):
    await limit.call("workflow", 5)
    waiting, script = await limit.queue("workflow", 1), await limit.queue("script", 2)
    before = await limit.run_id()
    await stop(limit, how)

    async def has_both():
        return await limit.run_id() != before and len((await limit.of().status()).waiters) == 2

    await until(has_both)
    waiters = (await limit.of().status()).waiters
    assert [(each.workflow_id, each.count) for each in waiters] == [(waiting.id, 1), ("", 2)]
    await cancel(script)


async def test_after_a_terminate_the_terms_can_change_and_the_bucket_refills(limit):
    last = await limit.call("script")
    await limit.handle.terminate()
    assert await limit.call("script", 2, QUICK) >= last + RESERVE_AHEAD_MS + 100


@pytest.mark.tuning(lock_idle_seconds=0.3)
async def test_it_ends_only_when_it_is_full_and_then_starts_full(limit, caller):
    granted_ms = await limit.call(caller, 2, {"rate": 2, "burst": 2})
    await limit.handle.result()
    closed = await limit.handle.describe()
    assert closed.status == WorkflowExecutionStatus.COMPLETED
    assert closed.close_time.timestamp() * 1000 >= granted_ms + 1000
    assert isinstance(await limit.try_as(caller, 5), int)


@thread
async def takes_after_a_gate() -> int | str | None:
    await gate("first")
    return await _outcome(RateLimit(own_name(), "r", **HOURLY), 2, {})


async def test_a_caller_that_is_reset_into_its_wait_takes_again(runner):
    limit = Limit(runner, "rate")
    runner.open("first")
    async with runner.running(takes_after_a_gate) as handle:
        first = await runner.result(handle)
        task = completed_tasks((await handle.fetch_history()).events)[-1]
        again = await reset_to(runner.client, handle.id, task)
        assert await runner.result(again) > first
        assert (await limit.of().status()).rate.available == 1


# Who serves it, and who sees it.

SCRIPT = """
import asyncio, sys
from temporalio.client import Client
from temporal_threads import RateLimit, ThreadsPlugin

async def main(address, name):
    client = await Client.connect(address, plugins=[ThreadsPlugin(lock_task_queue=name)])
    limit = RateLimit(name, "r", rate=1, per=3600, burst=3, client=client)
    print([bool(await limit.try_take()) for _ in range(2)])

asyncio.run(main(*sys.argv[1:]))
"""


async def test_scripts_serve_it_themselves_and_exit_cleanly(temporal):
    address, pipe = temporal.client.service_client.config.target_host, asyncio.subprocess.PIPE
    for expected in (b"[True, True]\n", b"[True, False]\n"):
        script = await asyncio.create_subprocess_exec(
            sys.executable, "-c", SCRIPT, address, temporal.task_queue, stdout=pipe, stderr=pipe
        )
        assert (*await script.communicate(), script.returncode) == (expected, b"", 0)
    await temporal.client.get_workflow_handle(f"rate:{temporal.task_queue}:r").terminate()


async def test_the_status_and_the_details_show_the_terms_and_the_waiters(limit):
    assert (await limit.of().status()).rate is None
    await limit.call("script", 3)
    waiting, script = await limit.queue("workflow", 4), await limit.queue("script", 3, priority=1)
    status = await limit.of({"rate": 9}).status()
    assert (status.kind, status.rate) == ("rate", RateStatus(**HOURLY, available=2))
    assert [(w.count, w.priority, w.who) for w in status.waiters] == [
        (3, 1, limit.runner.client.identity),
        (4, 3, waiting.id),
    ]
    details = (await limit.handle.query("__temporal_workflow_metadata")).current_details
    assert details.startswith("**Rate limit with rate=1, per=3600, burst=5**")
    assert "3 tokens, priority 1" in details.partition("**Queue of 2**\n\n1. ")[2].splitlines()[0]
    caller = plain_client(limit.runner.client).get_workflow_handle(waiting.id)
    assert limit.id in str(await caller.query("temporal-threads.tree"))
    await cancel(script)


@pytest.mark.tuning(status_answer_seconds=0)
async def test_the_status_is_read_from_the_history_if_no_worker_answers(limit, caller):
    await limit.call(caller, 3)
    status = await limit.of().status()
    assert (status.served, status.rate) == (False, RateStatus(**HOURLY, available=2))


async def test_the_host_wakes_it_when_a_short_timer_is_late(limit, monkeypatch):
    # With this margin, every short timer counts as late.
    monkeypatch.setattr(lock_workflow, "_WAKE_MARGIN_MS", -1_000)
    monkeypatch.setattr(Waker, "_would_help", lambda _: False)

    async def woken_during_a_take():
        await limit.call("workflow", 1, {"rate": 1.1, "burst": 1})
        return await signals(limit.handle, WAKE_SIGNAL)

    await until(woken_during_a_take)


async def test_a_waiting_workflow_costs_one_timer_for_its_whole_wait(limit):
    await limit.call("workflow", 5)
    await limit.queue("workflow", 1)
    timer = (await events(limit.handle, "timer_started"))[-1]
    assert timer.start_to_fire_timeout.ToTimedelta() > 59 * MINUTE


@thread
async def takes_for_days() -> float:
    limit = RateLimit(own_name(), "r", rate=1, per=timedelta(days=1))
    times = [(await limit.take()).granted_at for _ in range(4)]
    return (times[-1] - times[0]) / timedelta(days=1)


@pytest.mark.slow
@pytest.mark.temporal(time_skipping=True)
async def test_days_of_waiting_pass_on_the_time_skipping_server(runner):
    limit = Limit(runner, "rate").of({"rate": 1, "per": timedelta(days=1)})
    async with runner.worker(takes_for_days):
        assert 3 <= await runner.result(await runner.start(takes_for_days)) < 3.01
        with pytest.raises(LockTimeoutError):
            await limit.take(wait_timeout=0.5)
        await runner.temporal.skip(timedelta(days=1))
        assert await limit.try_take()


async def test_a_closed_waiter_does_not_set_a_successors_terms(runner):
    async with runner.worker(in_workflow):
        limit = Limit(runner, "rate")
        await limit.call("workflow", 5)
        old_caller = await limit.queue("workflow", 1)
        await old_caller.terminate()
        await limit.handle.terminate()
        assert isinstance(outcome := await limit.call("script", 1, QUICK), int), outcome
