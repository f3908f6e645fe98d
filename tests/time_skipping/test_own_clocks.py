"""Locks where the server skips time for each workflow separately. That needs server 1.32."""

import pytest
from temporalio import workflow
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import Worker

from temporal_threads import LockError, ThreadsPlugin, thread
from temporal_threads.client.server_kind import ServerKind, server_kind
from temporal_threads.locks.protocol import Address
from temporal_threads_dev_server import find_program
from tests.support import MINUTE, RUNNER
from tests.time_skipping.programs import DAY, KINDS, fill_pool, hold_for, in_days, take, work


@thread
async def ask_with_a_deadline(kind: str) -> str:
    try:
        async with take(kind, 30 * DAY):
            await workflow.sleep(0.1)
            return "held"
    except LockError as error:
        return f"{type(error).__name__}: {error}"


@pytest.fixture
async def clocks_server():
    program = find_program()
    assert program, "run make setup"
    async with await WorkflowEnvironment.start_time_skipping_v2(
        dev_server_existing_path=str(program),
        dev_server_extra_args=["--dynamic-config-value=frontend.WorkflowTimeSkippingEnabled=true"],
        dev_server_startup_timeout=MINUTE,
        plugins=[ThreadsPlugin()],
    ) as environment:
        client = environment.client
        if await server_kind(client) is not ServerKind.WORKFLOW_CLOCKS:
            pytest.skip("set TEMPORAL_CLI to a program with server 1.32 or later")
        workflows = [hold_for.workflow, ask_with_a_deadline.workflow]
        async with Worker(
            client, task_queue="q", workflows=workflows, activities=[work], workflow_runner=RUNNER
        ):
            await fill_pool(client)
            yield environment


async def run(environment, root, *args):
    return await environment.client.execute_workflow(
        root.workflow.run, args=args, id="caller", task_queue="q"
    )


async def test_a_deadline_is_refused_with_the_reason(clocks_server):
    for kind in KINDS:
        answer = await run(clocks_server, ask_with_a_deadline, kind)
        assert answer.startswith("LockError: ")
        assert "skips time for this workflow alone" in answer
        assert "unlock_timeout=None" in answer


async def test_a_lease_without_a_deadline_is_kept_for_days(clocks_server):
    for kind in KINDS:
        assert in_days([await run(clocks_server, hold_for, kind, 10, False)]) == [[0, 10]]


async def test_a_caller_in_real_time_gets_a_lock_in_real_time(clocks_server):
    with clocks_server.with_time_skipping_disabled():
        handle = await clocks_server.client.start_workflow(
            ask_with_a_deadline.workflow.run, "mutex", id="caller", task_queue="q"
        )
    assert await handle.result() == "held"
    lock = clocks_server.client.get_workflow_handle(Address("mutex", "lab", "bench").lock_id)
    assert await clocks_server.get_time_skipping_info(lock) is None
