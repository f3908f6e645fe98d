"""Readers, priorities, counts, sizes and several locks at once, through terminates and resets."""

import asyncio

import pytest

from temporal_threads import LockLostError
from tests.locks.support import VARIANTS, holder, reset, revoke, sleeper, take
from tests.resets import completed_tasks, reset_to
from tests.support import events, until

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("lock", VARIANTS, indirect=True)]


def terms_in(state):
    tickets = [*state.holders, *state.waiters]
    return state.permits, [(t.request, t.token, t.member, t.deadline_ms) for t in tickets]


async def stop(runner, lock, how):
    """Terminate or reset the lock's workflow. Only a reset starts its successor."""
    await until(lambda: events(lock.handle, "workflow_task_completed"))
    if how == "terminate":
        await lock.handle.terminate()
    else:
        rewound = await reset(runner, lock.handle, "workflow_execution_started")
        await until(lambda: events(rewound, "workflow_execution_continued_as_new"))


async def reset_into_block(runner, handle):
    """Reset a holder to the task in which it began its work."""
    history = (await handle.fetch_history()).events
    return await reset_to(runner.client, handle.id, completed_tasks(history)[-1])


@pytest.mark.parametrize("how", ["terminate", "reset"])
async def test_a_successor_keeps_the_terms_of_workflows_and_scripts(runner, lock, how):
    async def script():
        async with lock.take() as lease:
            await runner.add("script")
            before = await lock.until(1, 2)
            await stop(runner, lock, how)
            await lease.extend(1)
            assert terms_in(await lock.until(1, 2))[1][-2:] == terms_in(before)[1][-2:]
            await runner.add("script leaves")

    async with runner.worker(holder):
        handles = [await lock.held_by(holder, "a"), await lock.awaited_by(holder, "b")]
        scripted = asyncio.create_task(script())
        await lock.until(1, 2)
        handles.append(await lock.awaited_by(holder, "c"))
        size, tickets = terms_in(await lock.until(1, 3))
        await stop(runner, lock, how)
        handles.append(await lock.awaited_by(holder, "d"))
        size_after, tickets_after = terms_in(await lock.until(1, 4))
        assert (size_after, tickets_after[: len(tickets)]) == (size, tickets)
        runner.open(*"abcd")
        await scripted
        tokens = [await runner.result(handle) for handle in handles]
    assert tokens == sorted(set(tokens))
    names = ["a", "b", "script", "c", "d"]
    assert runner.trace == [text for name in names for text in (name, f"{name} leaves")]


@pytest.mark.parametrize("how", ["terminate", "reset"])
async def test_a_holder_that_is_stopped_has_lost_all_that_it_held(runner, lock, how):
    async with runner.worker(holder):
        first = await lock.held_by(holder, "a", unlock_timeout=3600, grace=0.1)
        if how == "terminate":
            await first.terminate()
        else:
            again = await reset_into_block(runner, first)
            assert await runner.result(again) == "LockLostError"
        kind, client = lock.rivals_terms().kind, runner.client
        async with take(kind, namespace=lock.namespace, client=client) as lease:
            assert lease.previous_outcome == "lost"
            await lock.until(1, 0)


@pytest.mark.parametrize("how", ["terminate", "reset"])
async def test_a_waiter_that_is_stopped_leaves_no_request_behind(runner, lock, how):
    async with runner.worker(holder):
        await lock.held_by(holder, "a")
        stopped = await lock.awaited_by(holder, "b", grace=0.1)
        last = await lock.awaited_by(holder, "c")
        if how == "terminate":
            await stopped.terminate()
        else:
            await until(lambda: events(stopped, "timer_started"))
            again = await reset(runner, stopped, "workflow_execution_started")
        runner.open(*"abc")
        await runner.result(last)
        if how == "reset":
            assert isinstance(await runner.result(again), int)
        await lock.until(0, 0)
    assert runner.trace.count("b") == (how == "reset")


async def test_a_script_hears_of_a_loss_from_a_successor(runner, lock):
    async with runner.worker(sleeper):
        with pytest.raises(LockLostError, match="the operator said so"):
            async with lock.take():
                await lock.handle.terminate()
                await lock.awaited_by(sleeper, "b")
                await revoke(lock)
                await asyncio.Future()
        await runner.seen("b")
