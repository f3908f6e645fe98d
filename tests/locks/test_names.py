"""Names and arguments that a lock refuses before it sends anything."""

import pytest
from temporalio import workflow

from temporal_threads import Mutex, ResourcePool, Semaphore, thread
from temporal_threads.locks.protocol import Address
from temporal_threads.runtime.gates import ReplayGate
from tests.support import own_name


def requests(namespace, client=None, **options):
    """Give a function for each call that asks for a lock."""
    mutex, semaphore = Mutex(namespace, client=client), Semaphore(namespace, client=client)
    pool = ResourcePool(namespace, "p", client=client)
    return [
        lambda: mutex.lock("r", 60, **options),
        lambda: mutex.try_lock("r", 60, **options),
        lambda: semaphore.acquire("r", 60, permits=2, **options),
        lambda: semaphore.try_acquire("r", 60, permits=2, **options),
        lambda: pool.acquire(60, **options),
        lambda: pool.try_acquire(60, **options),
    ]


async def refusals(calls, kind):
    messages = []
    for call in calls:
        try:
            await call()
        except kind as error:
            messages.append(str(error))
    return messages


async def colon_refusals(client):
    pool = ResourcePool("db:eu", "p", client=client)
    return await refusals([*requests("db:eu", client), lambda: pool.add("r")], ValueError)


@thread
async def uses_a_colon() -> list[str]:
    return await colon_refusals(None)


@pytest.mark.parametrize("caller", ["workflow", "script"])
async def test_a_colon_in_a_namespace_is_refused_with_the_same_locks_other_name(runner, caller):
    said = await (
        runner.run(uses_a_colon) if caller == "workflow" else colon_refusals(runner.client)
    )
    assert len(said) == 7
    assert all("namespace 'db' and putting 'eu:' before each name" in each for each in said)
    assert Address("mutex", "db", "eu:r").lock_id == "mutex:db:eu:r"


@thread
async def began_before_colons_were_refused() -> str:
    async with Mutex(f"{own_name()}:eu").lock("r", 60) as lease:
        return lease.resource


async def test_a_history_that_has_a_colon_still_replays(runner, monkeypatch):
    with monkeypatch.context() as release:
        release.setattr(ReplayGate, "is_open", lambda _: False)
        assert await runner.run(began_before_colons_were_refused) == "r"


async def test_a_member_can_still_be_removed_from_a_pool_with_a_colon(runner):
    await ResourcePool(f"{runner.temporal.task_queue}:eu", "p", client=runner.client).remove("r")


@workflow.defn
class PassesPatience:
    @workflow.run
    async def run(self) -> list[str]:
        return await refusals(requests("n", patience=60), TypeError)


async def test_patience_is_refused_in_a_workflow_and_when_it_is_too_short(runner):
    said = await runner.run(PassesPatience)
    assert ["patience is for scripts" in each for each in said] == [True] * 6
    said = await refusals(requests("n", runner.client, patience=0.5), ValueError)
    assert ["patience must be 1 s or more" in each for each in said] == [True] * 6
