"""An item of a ``@per_item`` function cannot tell its batch from an activity of its own."""

import asyncio
import multiprocessing
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from datetime import timedelta

import pytest
from temporalio import activity, exceptions
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.worker import SharedStateManager

from temporal_threads import (
    LimitError,
    current_thread,
    for_each,
    paged,
    parallel_map,
    per_item,
    thread,
)
from temporal_threads.fanout.activity import give_back
from tests.fanout.support import CALLS, COMMON, QUICKLY, double, fan_out_runs, numbers, scheduled
from tests.support import LIGHT_RUNNER, MINUTE, until

COUNT = 4
TENANT: ContextVar[int | None] = ContextVar("tenant", default=None)


@dataclass
class Shared:
    seen: list[int] = field(default_factory=list)


def attempt_failing_twice(n, shared):
    info = activity.info()
    CALLS.append((n, info.workflow_run_id, info.activity_id))
    if n == 1 and info.attempt < 3:
        raise ValueError
    return info.attempt


def options(n, shared):
    info = activity.info()
    return [
        info.start_to_close_timeout.total_seconds(),
        info.schedule_to_close_timeout,
        info.retry_policy.maximum_attempts,
    ]


def started_time(n, shared):
    CALLS.append(activity.info().started_time)
    return CALLS.count(CALLS[-1])


def task_token(n, shared):
    CALLS.append(activity.info().task_token)
    return CALLS.count(CALLS[-1])


def shared_argument(n, shared):
    shared.seen.append(n)
    return shared.seen


def context_variable(n, shared):
    before = TENANT.get()
    TENANT.set(n)
    return before


def context_left_behind(n, shared):
    CALLS.append((copy_context(), activity.info().activity_id))
    return all(context.run(activity.info).activity_id == own for context, own in CALLS)


def heartbeat_details(n, shared):
    if n % 2 or activity.info().attempt > 1:
        return list(activity.info().heartbeat_details)
    activity.heartbeat("reached", n)
    raise ValueError


def log_details(n, shared):
    _, keywords = activity.logger.process("", {})
    return keywords["extra"]["temporal_activity"]["activity_id"] == activity.info().activity_id


def calling_thread(n, shared):
    return current_thread().path


# Each probe runs as an item, and must give these results.
PROBES = {
    attempt_failing_twice: [1, 3, 1, 1],
    options: [[60, None, 3]] * COUNT,
    started_time: [1] * COUNT,
    task_token: [1] * COUNT,
    shared_argument: [[0], [1], [2], [3]],
    context_variable: [None] * COUNT,
    context_left_behind: [True] * COUNT,
    heartbeat_details: [["reached", 0], [], ["reached", 2], []],
    log_details: [True] * COUNT,
    calling_thread: ["0"] * COUNT,
}


class Abort(BaseException):
    """An exception that ``except Exception`` does not catch."""


def deeply_caused():
    error = None
    for _ in range(120):
        error, cause = ApplicationError("", type="Deep"), error
        error.__cause__ = cause
    return error


def completing_async():
    try:
        activity.raise_complete_async()
    except BaseException as error:
        return error


# What item 1 raises, the type that is reported for it, and how many attempts it has.
RAISED = {
    "BaseException": (Abort, "Abort", 3),
    "SystemExit": (SystemExit, "SystemExit", 3),
    "KeyboardInterrupt": (KeyboardInterrupt, "KeyboardInterrupt", 3),
    "GeneratorExit": (GeneratorExit, "GeneratorExit", 3),
    "asyncio's cancel": (asyncio.CancelledError, "CancelledError", 3),
    "temporalio's cancel": (exceptions.CancelledError, "CancelledError", 3),
    "TimeoutError": (TimeoutError, "TimeoutError", 3),
    "unwritable details": (lambda: ApplicationError("no", threading.Lock()), None, 3),
    "the plugin's own kind": (lambda: LimitError("mine", limit="x"), "LimitError", 1),
    "complete_async": (completing_async, "TypeError", 1),
}


def act(n, way, shared):
    if way not in RAISED:
        return globals()[way](n, shared)
    CALLS.append(n)
    if n == 1:
        raise RAISED[way][0]()
    return None


@per_item
def sync(n: int, way: str, shared: Shared):
    return act(n, way, shared)


@per_item
async def quick(n: int, way: str, shared: Shared):
    return act(n, way, shared)


@per_item
async def waiting(n: int, way: str, shared: Shared):
    await asyncio.sleep(0)
    return act(n, way, shared)


KINDS = {"sync": sync, "quick": quick, "waiting": waiting}


@pytest.fixture
def worker_options():
    with ThreadPoolExecutor(100) as pool:
        activities = [fn.activity for fn in KINDS.values()]
        yield {"activities": activities, "activity_executor": pool, "workflow_runner": LIGHT_RUNNER}


@thread
async def probed(way: str) -> dict[str, list]:
    found = {}
    for kind, fn in KINDS.items():
        found[kind] = await parallel_map(
            fn, range(COUNT), way, Shared(), batch_size=COUNT, **QUICKLY
        )
    return found


@pytest.mark.slow
@pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe.__name__)
async def test_an_item_shares_nothing_with_its_batch(runner, worker_options, probe):
    found = await runner.run(probed, probe.__name__, **worker_options)
    assert found == dict.fromkeys(KINDS, PROBES[probe])


@thread
async def raising(way: str) -> list:
    found = []
    for fn, size in [*((fn, COUNT) for fn in KINDS.values()), (sync, 1), (quick, 1)]:
        report = await for_each(
            fn, range(COUNT), way, Shared(), batch_size=size, tolerated_failures=1, **QUICKLY
        )
        found += [[each.index, each.error.type] for each in report.failures]
    return found


@pytest.mark.slow
@pytest.mark.parametrize("way", RAISED)
async def test_whatever_an_item_raises_is_its_own_failure(runner, worker_options, calls, way):
    _, reported, attempts = RAISED[way]
    failures = await runner.run(raising, way, **worker_options)
    assert [index for index, _ in failures] == [1] * 5
    assert reported is None or {kind for _, kind in failures} == {reported}
    assert Counter(calls) == {n: 5 * (attempts if n == 1 else 1) for n in range(COUNT)}


@per_item
def awkward(n: int) -> None:
    raise [StopIteration(), deeply_caused()][n]


@thread
async def awkward_errors() -> list[str]:
    policy = RetryPolicy(timedelta(milliseconds=10), maximum_attempts=2)
    policy.non_retryable_error_types = ["Deep"]
    options = {"start_to_close_timeout": MINUTE, "retry_policy": policy}
    report = await for_each(awkward, [0, 1], batch_size=2, tolerated_failures=2, **options)
    return [each.error.type for each in report.failures]


async def test_errors_that_a_future_or_a_message_cannot_hold_are_reported(runner, worker_options):
    worker_options["activities"] = [awkward.activity]
    assert await runner.run(awkward_errors, **worker_options) == ["StopIteration", "Deep"]


@per_item
async def own_task(n: int) -> None:
    CALLS.append((n, task := asyncio.current_task()))
    if n in (1, 2) and activity.info().attempt == 1:
        task.cancel()
    if n != 1:
        with suppress(TimeoutError):
            async with asyncio.timeout(0.001):
                await asyncio.Future()


@thread
async def own_tasks() -> int:
    return (await for_each(own_task, [1, 0, 2, 3, 4], batch_size=5, **QUICKLY)).succeeded


async def test_an_item_that_waits_has_its_own_task_and_may_cancel_it(runner, calls):
    assert await runner.run(own_tasks, activities=[own_task.activity]) == 5
    assert [n for n, _ in calls] == [1, 0, 2, 3, 4, 2]
    assert len({task for _, task in calls}) == len(calls)


@per_item
def deaf(n: int) -> None:
    with suppress(exceptions.CancelledError):
        CALLS.append(n)
        while True:
            time.sleep(0.001)


@per_item
async def deaf_async(n: int) -> None:
    with suppress(asyncio.CancelledError):
        CALLS.append(n)
        await asyncio.Future()


@thread
async def deaf_batch(is_sync: bool) -> None:
    await for_each(deaf if is_sync else deaf_async, range(3), batch_size=3, **QUICKLY)


@pytest.mark.parametrize("is_sync", [True, False])
async def test_an_item_cannot_swallow_the_next_ones_cancel(runner, worker_options, calls, is_sync):
    async def began():
        return calls

    worker_options["activities"] = [deaf.activity, deaf_async.activity]
    async with runner.running(deaf_batch, is_sync, **worker_options) as handle:
        await until(began)
        await handle.cancel()
        await runner.error(handle)
    assert calls == [0]


@per_item
async def keyed(n: int) -> None:
    info = activity.info()
    CALLS.append((n, info.workflow_run_id, info.activity_id, info.attempt))
    if n % 10 == 0 and info.attempt == 1:
        # The retry is due late enough for some to come in a later run.
        raise ApplicationError("again", next_retry_delay=timedelta(seconds=1.5))


@thread
async def keyed_twice() -> None:
    await for_each(keyed, paged(numbers, 60, page_size=5), batch_size=5, concurrency=2, **QUICKLY)
    await for_each(keyed, [61, 62], batch_size=2, **QUICKLY)


async def test_an_items_key_is_its_own_in_every_run_and_fan_out(low_limits_runner, calls):
    await low_limits_runner.run(keyed_twice, activities=[numbers, keyed.activity])
    assert len(await fan_out_runs(low_limits_runner)) > 2
    assert len(calls) == 68
    assert len({call[:3] for call in calls}) == len({call[2] for call in calls}) == 62


@per_item
def resumable(n: int) -> list:
    info = activity.info()
    CALLS.append((n, info.activity_id))
    if n == 1 and info.attempt == 1:
        activity.heartbeat("half")
        while True:
            time.sleep(0.01)
    return [min(info.attempt, 2), *info.heartbeat_details]


@thread
async def resumed(seconds: int) -> list[list]:
    return await parallel_map(resumable, range(3), batch_size=3, start_to_close_timeout=seconds)


@pytest.mark.slow
async def test_keys_and_checkpoints_survive_a_split(
    replaying_runner, worker_options, calls, monkeypatch
):
    # The last item has to be in the batch still when that is split.
    monkeypatch.setattr(give_back, "_GRACE_SECONDS", 600)
    worker_options["activities"] = [resumable.activity]
    assert await replaying_runner.run(resumed, 1, **worker_options) == [[2], [2, "half"], [2]]
    assert len(set(calls)) == 3


async def test_a_checkpoint_survives_a_shutdown(runner, worker_options, calls):
    async def stuck():
        (run,) = await fan_out_runs(runner) or [None]
        if run is None:
            return False
        description = await runner.client.get_workflow_handle(run.workflow_id).describe()
        pending = description.raw_description.pending_activities
        return any(each.heartbeat_details.payloads for each in pending)

    worker_options["activities"] = [resumable.activity]
    async with runner.worker(resumed, activities=None):
        async with runner.worker(**worker_options):
            handle = await runner.start(resumed, 60)
            await until(stuck)
        async with runner.worker(**worker_options):
            assert await runner.result(handle) == [[1], [2, "half"], [1]]


@per_item
async def never_well(n: int) -> None:
    CALLS.append(n)
    raise ApplicationError("no", next_retry_delay=timedelta(seconds=[0.5, 100][n]))


@thread
async def out_of_time() -> int:
    options = {"schedule_to_close_timeout": 50, "retry_policy": RetryPolicy(maximum_attempts=2)}
    report = await for_each(never_well, [0, 1], batch_size=2, tolerated_failures=2, **options)
    return report.failed


async def test_the_total_timeout_covers_the_attempt_in_the_batch(runner, calls):
    assert await runner.run(out_of_time, activities=[never_well.activity]) == 2
    assert calls == [0, 1, 0]
    _, retry = await scheduled(runner)
    assert retry.schedule_to_close_timeout.ToMilliseconds() <= 49_500


@per_item
def in_process(n: int, shared: Shared) -> list:
    return [activity.info().activity_id, shared_argument(n, shared), context_variable(n, shared)]


@thread
async def on_processes() -> list[list]:
    return await parallel_map(in_process, range(3), Shared(), batch_size=3, **QUICKLY)


async def test_items_share_nothing_on_a_process_pool(runner):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(1, context) as pool:
        found = await runner.run(
            on_processes,
            activities=[in_process.activity],
            activity_executor=pool,
            max_concurrent_activities=1,
            shared_state_manager=SharedStateManager.create_from_multiprocessing(manager),
        )
    assert len({activity_id for activity_id, *_ in found}) == 3
    assert [rest for _, *rest in found] == [[[n], None] for n in range(3)]


@thread
async def limited(batch_size: int | None) -> list[int]:
    return await parallel_map(double, range(30), batch_size=batch_size, concurrency=5, **QUICKLY)


@pytest.mark.parametrize("batch_size", [None, 10])
@pytest.mark.parametrize(
    "limit", ["max_activities_per_second", "max_task_queue_activities_per_second"]
)
async def test_a_workers_rate_limit_counts_items(runner, calls, limit, batch_size):
    doubled = await runner.run(limited, batch_size, activities=COMMON, **{limit: 200})
    assert doubled == [*range(0, 60, 2)]
    assert len(await scheduled(runner)) == len(calls) == 30
