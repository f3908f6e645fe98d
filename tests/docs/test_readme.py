"""The README's two fragments run, and do what it says of them."""

import asyncio
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.client import WorkflowFailureError
from temporalio.exceptions import ApplicationError

from temporal_threads import Mutex, spawn_each, wait_all
from tests.benchmarks.lock_baseline import PlainLock
from tests.docs.pages import ROOT, blocks


@activity.defn
async def signal_with_start_mutex(bot: str) -> None:
    await activity.client().start_workflow(
        PlainLock.run,
        args=["perf", bot, 600 * 10**9],
        id=f"mutex:perf:{bot}",
        task_queue=activity.info().task_queue,
        start_signal="request-lock-event",
        start_signal_args=[activity.info().workflow_id],
    )


@activity.defn
async def measure(bot: str) -> float:
    return len(bot) / 2


def define(fragment):
    names = {
        "MINUTE": timedelta(minutes=1),
        "Mutex": Mutex,
        "measure": measure,
        "signal_with_start_mutex": signal_with_start_mutex,
        "spawn_each": spawn_each,
        "wait_all": wait_all,
        "timedelta": timedelta,
        "workflow": workflow,
    }
    exec(fragment, names)
    return names


BEFORE, AFTER = map(define, blocks(ROOT / "README.md", "python"))


@workflow.defn(sandboxed=False)
class Before:
    @workflow.run
    async def run(self, bot: str) -> float:
        return await BEFORE["benchmark"](bot)


@workflow.defn(sandboxed=False)
class After:
    @workflow.run
    async def run(self, bots: list[str]) -> list[float]:
        return await AFTER["benchmark_all"](bots)


async def test_the_plain_caller_takes_and_releases_a_hand_written_mutex(temporal):
    async with temporal.worker([Before, PlainLock], [signal_with_start_mutex, measure]):
        both = asyncio.gather(*(temporal.run(Before.run, "plain") for _ in range(2)))
        assert await both == [2.5, 2.5]
        await temporal.client.get_workflow_handle("mutex:perf:plain").terminate()


async def test_the_librarys_caller_waits_for_each_machine(temporal):
    async with temporal.worker([After], [measure]):
        async with temporal.hold("perf", "a") as held:
            handle = await temporal.start(After.run, ["a", "bb"])
            assert await held.waiters(1) == [handle.id]
        assert await temporal.result(handle) == [0.5, 1.0]


async def test_a_failure_stops_and_unlocks_the_other_machines_first(temporal):
    started, stopped = asyncio.Event(), asyncio.Event()

    @activity.defn(name="measure")
    async def fail_or_hang(bot: str) -> float:
        if bot == "broken":
            await started.wait()
            raise ApplicationError("no power", non_retryable=True)
        started.set()
        try:
            while True:
                activity.heartbeat()
                await asyncio.sleep(0.05)
        finally:
            stopped.set()

    often = timedelta(milliseconds=100)
    async with temporal.worker([After], [fail_or_hang], default_heartbeat_throttle_interval=often):
        with pytest.raises(WorkflowFailureError):
            await temporal.run(After.run, ["sound", "broken"])
        assert stopped.is_set()
        lease = await Mutex("perf", client=temporal.client).try_lock("sound", 60)
        assert lease.previous_outcome == "released"
        await lease.unlock()
