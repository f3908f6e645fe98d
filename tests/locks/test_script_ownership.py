"""Every way to own a lease in a script, and what ends the lease in each."""

import asyncio
import gc
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress

import pytest

from temporal_threads import LockLostError
from tests.locks.support import revoke
from tests.support import until


async def take(lock):
    return await lock.take()


async def in_a_task_group(lock):
    async with asyncio.TaskGroup() as group:
        task = group.create_task(take(lock))
    return task.result()


async def through_gather(lock):
    [lease] = await asyncio.gather(take(lock))
    return lease


async def through_a_queue(lock):
    async def produce():
        queue.put_nowait(await lock.take())

    queue = asyncio.Queue()
    await asyncio.create_task(produce())
    return await queue.get()


async def through_two_tasks(lock):
    async def outer():
        return await asyncio.create_task(take(lock))

    return await asyncio.create_task(outer())


async def asked_for_by_a_task_that_has_returned(lock):
    async def ask():
        return lock.take()

    return await asyncio.ensure_future(await asyncio.create_task(ask()))


async def from_another_thread(lock):
    loop = asyncio.get_running_loop()
    return await asyncio.to_thread(
        lambda: asyncio.run_coroutine_threadsafe(take(lock), loop).result()
    )


HANDED_ON = {
    "the same task": take,
    "create_task": lambda lock: asyncio.create_task(take(lock)),
    "wait_for": lambda lock: asyncio.wait_for(take(lock), 60),
    "shield": lambda lock: asyncio.shield(take(lock)),
    "ensure_future": lambda lock: asyncio.ensure_future(lock.take()),
    "TaskGroup": in_a_task_group,
    "gather": through_gather,
    "a queue": through_a_queue,
    "two tasks": through_two_tasks,
    "a request that was handed on": asked_for_by_a_task_that_has_returned,
    "run_coroutine_threadsafe": from_another_thread,
}


@pytest.mark.parametrize("way", HANDED_ON)
async def test_a_lease_outlives_the_task_that_took_it_and_returned(mutex, way):
    lease = await HANDED_ON[way](mutex)
    assert [ticket.token for ticket in (await mutex.state()).holders] == [lease.token]
    assert lease.held
    await asyncio.create_task(lease.unlock())
    await mutex.until(0, 0)


async def test_a_lease_that_nothing_refers_to_is_kept(mutex):
    def script():
        async def main():
            async def take_and_drop():
                await mutex.take()

            await asyncio.create_task(take_and_drop())
            gc.collect()
            return len((await mutex.state()).holders)

        return asyncio.run(main())

    assert await asyncio.to_thread(script) == 1
    await mutex.until(0, 0)


async def its_task_fails(lock, leases):
    async def task():
        leases.append(await lock.take())
        raise KeyError("bug")

    with suppress(KeyError):
        await asyncio.create_task(task())


async def its_task_is_cancelled(lock, leases):
    async def task():
        leases.append(await lock.take())
        asyncio.current_task().cancel()
        await asyncio.Future()

    await asyncio.wait([asyncio.create_task(task())])


async def its_loop_ends(lock, leases):
    leases.append(await asyncio.to_thread(asyncio.run, take(lock)))


async def its_loop_is_closed_by_hand(lock, leases):
    def script():
        loop = asyncio.new_event_loop()
        leases.append(loop.run_until_complete(take(lock)))
        loop.close()

    await asyncio.to_thread(script)


@pytest.mark.parametrize(
    ("end", "reason"),
    [
        (its_task_fails, "failed with KeyError"),
        (its_task_is_cancelled, "was cancelled"),
        (its_loop_ends, "event loop has ended"),
        (its_loop_is_closed_by_hand, "event loop has ended"),
    ],
)
async def test_a_lease_ends_with_its_owner_and_its_next_use_says_so(mutex, end, reason):
    leases = []
    await end(mutex, leases)
    await mutex.until(0, 0)
    [lease] = leases
    assert not lease.held
    with pytest.raises(LockLostError, match=reason):
        await lease.extend(1)
    with pytest.raises(LockLostError, match=reason):
        await lease.unlock()
    await lease.unlock()


async def test_a_block_takes_a_lease_over_from_the_loop(mutex):
    lease = await asyncio.create_task(take(mutex))
    with pytest.raises(LockLostError, match="the operator said so"):
        async with lease:
            await revoke(mutex)
            await asyncio.Future()


async def test_the_loss_of_the_loops_lease_is_logged_and_raised(mutex, caplog):
    lease = await asyncio.create_task(take(mutex))
    await revoke(mutex)

    async def logged():
        return "is lost: the operator said so" in caplog.text

    await until(logged)
    with pytest.raises(LockLostError, match="the operator said so"):
        await lease.unlock()
    await mutex.until(0, 0)


CHILDREN = """
import asyncio, multiprocessing, sys
from temporalio.client import Client
from temporal_threads import Mutex, ThreadsPlugin

address, task_queue, namespace, method = sys.argv[1:]

async def connect():
    plugins = [ThreadsPlugin(lock_task_queue=task_queue)]
    return Mutex(namespace, client=await Client.connect(address, plugins=plugins))

async def forked(parents_mutex, parents_lease):
    print("held:", parents_lease.held)
    uses = [parents_lease.unlock, lambda: parents_lease.extend(1)]
    for use in [*uses, lambda: parents_mutex.lock("other", 60)]:
        try:
            await use()
        except RuntimeError as refusal:
            print(refusal, flush=True)

async def spawned():
    mutex = await connect()
    print("the parent's lock:", await mutex.try_lock("r", 60))
    async with mutex.lock("other", 60) as lease:
        print("its own:", lease.held, flush=True)

def child(function, *arguments):
    asyncio.run(function(*arguments))

async def main():
    mutex = await connect()
    async with mutex.lock("r", 600) as lease:
        work = (forked, mutex, lease) if method == "fork" else (spawned,)
        process = multiprocessing.get_context(method).Process(target=child, args=work)
        process.start()
        process.join()
        print("the parent:", lease.held, process.exitcode)

if __name__ == "__main__":
    asyncio.run(main())
"""


@pytest.fixture
def printed_with_a_child(temporal_server, runner, mutex, tmp_path):
    async def run(start_method):
        (path := tmp_path / "children.py").write_text(CHILDREN)
        words = [temporal_server.address, runner.temporal.plugin.lock_task_queue, mutex.namespace]
        script = await asyncio.create_subprocess_exec(
            sys.executable, path, *words, start_method, stdout=PIPE
        )
        printed, _ = await script.communicate()
        return printed.decode().splitlines()

    return run


async def test_a_forked_child_is_refused_and_leaves_its_parents_lease_alone(printed_with_a_child):
    held, unlock, extend, lock, parent = await printed_with_a_child("fork")
    assert (held, parent) == ("held: False", "the parent: True 0")
    assert unlock == extend
    assert unlock.startswith("the lease on 'r' cannot be used after a fork")
    assert lock.startswith("cannot take or serve locks after a fork")
    assert lock.endswith('multiprocessing.get_context("spawn")')


async def test_a_spawned_child_takes_locks_of_its_own(printed_with_a_child):
    assert await printed_with_a_child("spawn") == [
        "the parent's lock: None",
        "its own: True",
        "the parent: True 0",
    ]
