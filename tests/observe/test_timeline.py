"""The timeline, from a real run to a real browser."""

import pytest
from temporalio import workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    Channel,
    ChildWorkflow,
    ThreadFailedError,
    Variable,
    spawn,
    thread,
    wait_all,
)
from temporal_threads.observe.collect.queries import RunQuerier
from temporal_threads.observe.collect.timeline import gather_timeline
from temporal_threads.observe.lanes import Bar, Lane, Section, Timeline
from temporal_threads.observe.render.page import render_page
from tests.observe.support import HOSTILE
from tests.support import MINUTE, fail, gate, mutex, note

with workflow.unsafe.imports_passed_through():
    from tests.test_plugin import ENCRYPTING

SECRET = Variable("secret", str)


@thread
async def uses_the_bot() -> None:
    async with mutex().lock("bot", 600):
        await note("on the bot")
        await workflow.sleep(0.05)


@workflow.defn
class Ordinary:
    @workflow.run
    async def run(self, again: bool) -> None:
        if again:
            workflow.continue_as_new(False)
        await workflow.execute_local_activity("note", "local", start_to_close_timeout=MINUTE)


@thread
async def nightly() -> None:
    SECRET.declare("hunter2")
    await wait_all(
        spawn(uses_the_bot, name="near"), spawn(uses_the_bot, name="far", placement=ChildWorkflow())
    )
    with pytest.raises(ThreadFailedError):
        await spawn(fail, "no such bot", name="broken")
    await workflow.execute_child_workflow(Ordinary.run, True)


async def timeline_of(runner, handle, timeout=60, **options):
    return await gather_timeline(
        RunQuerier(runner.client, timeout), [await handle.describe()], **options
    )


def outline(section):
    return {
        f"{lane.path} {lane.name} {lane.status}": sorted(
            f"{bar.kind} {bar.label} {bar.outcome}" for bar in lane.bars
        )
        for lane in section.lanes.values()
    }


ON_THE_BOT = ["activity note completed", "hold bot released", "timer timer of 0.05 s fired"]


@pytest.mark.slow
@pytest.mark.parametrize("temporal_options", [{"data_converter": ENCRYPTING}], ids=[""])
async def test_a_run_is_drawn_with_its_locks_and_failures(runner, show):
    async with runner.running(nightly) as handle:
        await runner.result(handle)
        timeline = await timeline_of(runner, handle)
        shallow = await timeline_of(runner, handle, max_workflows=0)
    _, threads, continued, ordinary = timeline.sections
    assert outline(threads) == {
        "0 entrypoint completed": ["child Ordinary completed"],
        "0.1 near completed": [*ON_THE_BOT, "wait bot granted"],
        "0.2 far completed": [*ON_THE_BOT, "wait bot granted"],
        "0.3 broken failed": ["activity fail failed"],
    }
    assert outline(continued) == {"0 entrypoint continued_as_new": []}
    assert outline(ordinary) == {"0 entrypoint completed": ["activity note completed"]}
    assert timeline.notes == []
    assert shallow.notes == ["2 runs of child workflows were not read: raise --max-workflows"]

    unserved = await timeline_of(runner, handle, timeout=0.3)
    assert outline(unserved.sections[1]) == {
        "0 entrypoint completed": ["child Ordinary completed"],
        "0.1 near ": ON_THE_BOT,
        "0.2 far completed": ON_THE_BOT,
        "0.3 broken ": ["activity fail failed"],
    }
    assert "no worker answered" in unserved.notes[0]

    html = render_page(timeline)
    assert "hunter2" not in html
    page = await show(html)
    names = page.locator(".lane:visible .name")
    lock = f"mutex:{runner.temporal.task_queue}:bot"
    everything = [lock, "entrypoint", "near", "far", "broken", "entrypoint", "entrypoint"]
    assert await names.all_text_contents() == everything
    holds = await page.locator("section").first.locator(".hold").all()
    first, second = [await hold.bounding_box() for hold in holds]
    assert first["y"] == second["y"]
    assert first["x"] < second["x"]

    await page.hover(".bar.failed")
    assert "ApplicationError: no such bot" in await page.inner_text("#tip")
    width = (await page.locator("#ticks").bounding_box())["width"]
    await page.click("#in")
    assert (await page.locator("#ticks").bounding_box())["width"] > 1.9 * width
    await page.click("#fit")
    assert (await page.locator("#ticks").bounding_box())["width"] == width
    await page.fill("#filter", "FAR")
    assert await names.all_text_contents() == [lock, "far"]
    await page.fill("#filter", "")
    await page.check("#failures")
    assert await names.all_text_contents() == ["broken"]


@thread
async def is_hostile() -> None:
    async def fails():
        async with mutex().lock(HOSTILE, 600):
            await workflow.sleep(0.001, summary=HOSTILE)
        raise ApplicationError(HOSTILE, type=HOSTILE)

    with pytest.raises(ThreadFailedError):
        await spawn(fails, name=HOSTILE)
    spawn(Channel(name="<!--<script>").receive, name="$data \u2028\ud800")
    await gate("still running")


async def test_hostile_names_stay_text_and_an_open_run_shows_its_waits(runner, show):
    async with runner.worker(is_hostile):
        handle = await runner.start(is_hostile, id=f"{runner.temporal.task_queue}<b>&amp;</title>")
        await runner.seen("still running")
        page = await show(render_page(await timeline_of(runner, handle)))
    assert await page.title() == await page.text_content("h1") == handle.id
    assert await page.locator(".name").all_text_contents() == [
        f"mutex:{runner.temporal.task_queue}:{HOSTILE}",
        "entrypoint",
        HOSTILE,
        "$data \u2028?",
    ]
    assert await page.text_content(".waiting") == "waits for a value from channel '<!--<script>'"
    assert await page.locator(".bar.activity.open").count() == 1
    await page.hover(".end.failed")
    assert await page.text_content("#tip .error") == f"{HOSTILE}: {HOSTILE}"
    assert await page.locator("img, b, a").count() == 0
    assert await page.evaluate("[window.hacked, document.scripts.length]") == [None, 2]


def test_a_huge_timeline_is_cut_down_but_keeps_its_failures():
    lanes = {f"0.{n}": Lane(f"0.{n}", "worker", "completed", 1, 2) for n in range(10_000)}
    lanes["0.9999"].failure = "the last thread's failure"
    lanes["0.0"].bars = [Bar("activity", "step", n, n + 1) for n in range(30_000)]
    lanes["0.0"].bars[-1].failure = "the last bar's failure"
    html = render_page(Timeline("huge", 0, [Section("huge", lanes=lanes)]))
    assert html.count('"name":"worker"') == 3_000
    assert 15_000 < html.count('"label":"step"') <= 20_000
    for text in ("7,000 lanes are left out", "late bars", "last thread's", "last bar's"):
        assert text in html
