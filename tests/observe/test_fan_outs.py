"""How the tree and the timeline show a fan-out that has handed over."""

import pytest

from temporal_threads import ChildWorkflow, FanOutControl, for_each, thread
from temporal_threads.observe.collect.queries import RunQuerier
from temporal_threads.observe.collect.timeline import gather_timeline
from temporal_threads.observe.collect.tree import walk
from tests.observe.support import tree_of, waits
from tests.support import gate, until


@thread
async def document(name: str) -> None:
    await gate(name)


@thread
async def documents() -> None:
    names = [*["slow"] * 6, *["quick"] * 16, "last"]
    await for_each(document, names, placement=ChildWorkflow(), concurrency=8)


@pytest.mark.slow
async def test_a_paused_leader_is_shown_however_many_items_come_before_it(low_limits_runner):
    runner = low_limits_runner
    runner.open("quick")

    async def only_slow_items_are_left():
        return (await control.status())[0].done == 16

    async with runner.running(documents) as handle:
        control = FanOutControl(runner.client, handle.id, timeout=60)
        await runner.seen("last")
        await until(only_slow_items_are_left)
        await control.pause()
        tree = await tree_of(handle, runner.client, max_workflows=5)
        querier = RunQuerier(runner.client, 60)
        timeline = await gather_timeline(querier, [await handle.describe()])

    paused = "an operator: fan-out resume"
    assert waits(tree.root.children[0]) == ["its last items, after a hand-over"]
    assert [t.name for t in walk(tree.root) if paused in waits(t)] == ["document-continued"]
    lanes = timeline.sections[0].lanes.values()
    assert [lane.name for lane in lanes if paused in lane.waits] == ["document-continued"]
    assert sum(bar.label == "gate" for lane in lanes for bar in lane.bars) == 23
