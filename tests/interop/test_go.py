"""Real Go workflows beside Python callers, on our lock workflow and on a plain one in Go."""

import pytest
from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.client import WorkflowExecutionStatus

from temporal_threads import LockError, ResourcePool, thread
from temporal_threads.locks.protocol import released_token
from tests.interop.program import go_worker
from tests.locks.support import Lock, Terms, holder, signals
from tests.support import events, mutex, note, own_name, until

# With Go's build cache empty, the first test compiles the Go SDK.
pytestmark = pytest.mark.timeout(900)


async def go_job(
    lock, name, *, lock_type="MutexWorkflow", seconds=600, rounds=1, activity="gate", queue=None
):
    job = {
        "lock_type": lock_type,
        "namespace": lock.namespace,
        "resource": "r",
        "unlock_timeout_ns": round(seconds * 1e9),
        "rounds": rounds,
        "activity": activity,
        "activity_queue": lock.runner.temporal.task_queue,
        "name": name,
    }
    return await lock.runner.temporal.start(
        "GoJob", job, task_queue=queue or f"{lock.namespace}-go"
    )


async def go_tokens(handle):
    return [released_token(name) for name in await handle.result()]


@pytest.mark.parametrize("lock_type", ["MutexWorkflow", "mutexWorkflow", "perf.mutex-lock"])
async def test_go_and_python_take_turns_on_a_lock_that_go_started(runner, lock, lock_type):
    async with runner.worker(holder):
        first = await go_job(lock, "go 1", lock_type=lock_type)
        await runner.seen("go 1")
        second = await lock.awaited_by(holder, "python 2")
        third = await go_job(lock, "go 3", lock_type=lock_type)
        await lock.until(1, 2)
        assert runner.trace == ["go 1"]
        runner.open("go 1")
        await runner.seen("python 2")
        await lock.until(1, 1)
        assert runner.trace == ["go 1", "python 2"]
        runner.open("python 2", "go 3")
        tokens = [*await go_tokens(first), await runner.result(second), *await go_tokens(third)]
        await lock.until(0, 0)
    assert runner.trace == ["go 1", "python 2", "python 2 leaves", "go 3"]
    assert tokens == sorted(set(tokens))
    assert (await lock.handle.describe()).workflow_type == lock_type


@thread
async def contends(rounds: int) -> list[int]:
    tokens = []
    for _ in range(rounds):
        async with mutex().lock("r", 600) as lease:
            await note("python")
            tokens.append(lease.token)
    return tokens


async def test_under_contention_each_token_goes_to_one_caller(runner, lock):
    async with runner.worker(contends):
        async with lock.take(600) as lease:
            pythons = [await runner.start(contends, 5) for _ in range(2)]
            gos = [await go_job(lock, "go", rounds=5, activity="note") for _ in range(2)]
            await lock.until(1, 4)
        turns = [(token, "python") for h in pythons for token in await runner.result(h)]
        turns += [(token, "go") for h in gos for token in await go_tokens(h)]
    tokens, languages = zip(*sorted(turns), strict=True)
    assert len(set(tokens)) == 20
    assert tokens[0] > lease.token
    assert list(languages) == runner.trace


async def test_a_go_holder_keeps_a_pools_member_from_its_callers(runner, lock):
    pool = ResourcePool(lock.namespace, "bots", client=runner.client)
    async with runner.worker(holder):
        await pool.add("r")
        job = await go_job(lock, "go")
        await runner.seen("go")
        assert await pool.try_acquire(600) is None
        runner.open("go")
        async with pool.acquire(600) as lease:
            assert lease.token > max(await go_tokens(job))
        await runner.client.get_workflow_handle(f"pool:{lock.namespace}:bots").terminate()


async def test_a_closed_go_waiter_is_skipped(runner, lock):
    async with runner.worker(holder):
        await lock.held_by(holder, "a")
        job = await go_job(lock, "go")
        await lock.until(1, 1)
        await job.terminate()
        await lock.awaited_by(holder, "b")
        runner.open("a")
        await runner.seen("b")
        runner.open("b")
    assert "go" not in runner.trace


async def test_a_successor_honours_a_go_holder_and_does_not_grant_to_it_again(runner, lock):
    async with runner.worker(holder):
        job = await go_job(lock, "go")
        await runner.seen("go")
        await lock.handle.terminate()
        await lock.awaited_by(holder, "python")
        assert (await lock.until(1, 1)).holders[0].workflow_id == job.id
        assert len(await signals(job, "acquire-lock-event")) == 1
        assert runner.trace == ["go"]
        runner.open("go")


@thread
async def reports_refusal() -> str:
    try:
        async with mutex().lock("r", 600):
            return "granted"
    except LockError as error:
        return error.message


@pytest.fixture
def no_python_host(runner):
    runner.temporal.plugin.host_locks = False


async def test_a_python_caller_gives_back_a_go_hosted_lock_and_says_why(
    runner, lock, go_host, no_python_host
):
    async with go_host(), runner.worker(reports_refusal):
        first = await go_job(lock, "go 1")
        await runner.seen("go 1")
        python = await runner.start(reports_refusal)

        async def asked(times):
            return len(await signals(lock.handle, "request-lock-event")) == times

        await until(lambda: asked(2))
        second = await go_job(lock, "go 2")
        await until(lambda: asked(3))
        runner.open("go 1", "go 2")
        assert "hosted by a Go worker" in await runner.result(python)
        # Its lease would last ten minutes.
        await first.result()
        await second.result()


@thread
async def reports_a_pools_refusal() -> str:
    try:
        async with ResourcePool(own_name(), "bots").acquire(600):
            return "granted"
    except LockError as error:
        return error.message


async def test_a_pool_gives_back_a_go_hosted_member_and_its_caller_says_why(runner, lock, go_host):
    runner.temporal.plugin.lock_task_queue = f"{lock.namespace}-locks"
    async with go_host(), runner.worker(reports_a_pools_refusal):
        await ResourcePool(lock.namespace, "bots", client=runner.client).add("r")
        first = await go_job(lock, "go 1")
        await runner.seen("go 1")
        python = await runner.start(reports_a_pools_refusal)

        async def asked():
            return len(await signals(lock.handle, "request-lock-event")) == 2

        await until(asked)
        runner.open("go 1", "go 2")
        assert "hosted by a Go worker" in await runner.result(python)
        await first.result()
        await (await go_job(lock, "go 2")).result()


async def test_a_go_host_can_run_a_lock_that_python_started(runner, lock, go_host, no_python_host):
    async with go_host():
        assert "hosted by a Go worker" in await runner.run(reports_refusal)
        await lock.handle.result()


async def test_migration_once_the_go_hosted_lock_has_drained(runner, lock, go_host, no_python_host):
    runner.open("before")
    async with runner.worker(holder):
        async with go_host():
            await (await go_job(lock, "before")).result()
            await lock.handle.result()
        async with runner.temporal.plugin.serve_locks(runner.client):
            job = await go_job(lock, "after")
            await runner.seen("after")
            python = await lock.awaited_by(holder, "python")
            runner.open("after", "python")
            assert await go_tokens(job) == [await runner.result(python) - 1]
    assert runner.trace == ["before", "after", "python", "python leaves"]


async def test_migration_leaves_an_open_go_hosted_run_alone_until_it_is_terminated(
    runner, lock, go_host, no_python_host
):
    async def refused():
        failures = await events(lock.handle, "workflow_task_failed")
        cause = WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_NON_DETERMINISTIC_ERROR
        return any(failure.cause == cause for failure in failures)

    runner.open("before", "python")
    async with runner.worker(holder):
        async with go_host("-linger=1h"):
            await (await go_job(lock, "before")).result()
        async with runner.temporal.plugin.serve_locks(runner.client):
            await lock.handle.signal("temporal-threads.wake")
            await until(refused)
            assert (await lock.handle.describe()).status == WorkflowExecutionStatus.RUNNING
            await lock.handle.terminate()
            await runner.result(await runner.start(holder, "python", Terms()))
    assert runner.trace == ["before", "python", "python leaves"]


async def test_jobs_that_share_the_locks_task_queue_move_over_while_they_run(
    runner, temporal_server
):
    """The jobs stay on "mutex" throughout. Only the queue on which they start locks changes."""
    lock, ours = Lock(runner), runner.temporal.plugin.lock_task_queue
    assert ours != "mutex"

    def go_workers(*, start_locks_on):
        flags = "-shared=mutex", f"-lock-task-queue={start_locks_on}"
        return go_worker(temporal_server.address, *flags)

    async def job_that_has_asked(name, requests):
        async def asked():
            return len(await signals(lock.handle, "request-lock-event")) == requests

        job = await go_job(lock, name, queue="mutex")
        await until(asked)
        return job

    async with runner.worker(holder):
        async with go_workers(start_locks_on="mutex"):
            jobs = [await go_job(lock, "old holder", queue="mutex")]
            await runner.seen("old holder")
            jobs.append(await job_that_has_asked("old waiter", 2))

        async with go_workers(start_locks_on=ours):
            # The run that Go hosts goes on serving everyone until its queue is empty.
            jobs.append(await job_that_has_asked("new waiter", 3))
            assert (await lock.handle.describe()).task_queue == "mutex"
            assert runner.trace == ["old holder"]
            runner.open("old holder", "old waiter", "new waiter")
            for job in jobs:
                await job.result()
            await lock.handle.result()

            first = await go_job(lock, "new holder", queue="mutex")
            await runner.seen("new holder")
            assert (await lock.handle.describe()).task_queue == ours
            python = await lock.awaited_by(holder, "python")

        # A Go worker that was missed, or rolled back, joins the run that we host.
        async with go_workers(start_locks_on="mutex"):
            last = await go_job(lock, "straggler", queue="mutex")
            await lock.until(1, 2)
            assert runner.trace[-1] == "new holder"
            runner.open("new holder", "python", "straggler")
            tokens = [*await go_tokens(first), await runner.result(python), *await go_tokens(last)]
            await lock.until(0, 0)
    assert tokens == sorted(set(tokens))
    assert runner.trace == [
        *("old holder", "old waiter", "new waiter"),
        *("new holder", "python", "python leaves", "straggler"),
    ]
