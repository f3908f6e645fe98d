"""A run that replayed the first release's history gives a lease only to children it waits for."""

import pytest
from temporalio import workflow

from temporal_threads import ChildWorkflow, spawn, thread
from temporal_threads.locks.in_workflow.attachment import LEASES_HEADER
from temporal_threads.runtime.gates import ReplayGate
from tests.locks.support import Terms
from tests.support import LIGHT_RUNNER, gate, note, own_name


@thread
async def works_when_let() -> None:
    await note("child began")
    await gate("child")
    await note("child worked")


async def start_child(kind):
    if kind == "plain":
        id = f"{own_name()}-child"
        return await workflow.start_child_workflow(works_when_let.workflow.run, id=id)
    return spawn(works_when_let, placement=ChildWorkflow())


@thread
async def leaves_a_child(kind: str, block: bool) -> None:
    # A replay finds no marker here, as in a history of the first release.
    if workflow.unsafe.is_replaying():
        ReplayGate.LEASES.is_open()
    lease = await Terms().take()
    if block:
        async with lease:
            child = await start_child(kind)
    else:
        child = await start_child(kind)
        await gate("unlock")
        await lease.unlock()
    await note("released")
    await child


@thread
async def awaits_a_child() -> None:
    async with Terms().take():
        await (await start_child("plain"))


async def inheritances(handle):
    events = (await handle.fetch_history()).events
    starts = [each.start_child_workflow_execution_initiated_event_attributes for each in events]
    return [LEASES_HEADER in each.header.fields for each in starts if each.workflow_id]


@pytest.mark.parametrize(
    ("kind", "block", "inherits"),
    [
        ("plain", True, False),
        ("plain", False, False),
        ("thread", False, False),
        ("thread", True, True),
    ],
)
async def test_a_child_inherits_only_if_the_release_waits_for_it(runner, kind, block, inherits):
    options = {"workflow_runner": LIGHT_RUNNER, "max_cached_workflows": 0}
    async with runner.running(leaves_a_child, kind, block, **options) as handle:
        await runner.seen("child began")
        runner.open("unlock")
        if not inherits:
            await runner.seen("released")
        runner.open("child")
        await runner.result(handle)
    assert runner.trace[-1] == ("released" if inherits else "child worked")
    assert await inheritances(handle) == [inherits]


async def test_a_child_that_is_awaited_in_the_block_inherits_without_a_marker(runner):
    runner.open("child")
    async with runner.running(awaits_a_child, workflow_runner=LIGHT_RUNNER) as handle:
        await runner.result(handle)
    assert await inheritances(handle) == [True]
    events = (await handle.fetch_history()).events
    assert "core_patch" not in [
        each.marker_recorded_event_attributes.marker_name for each in events
    ]
