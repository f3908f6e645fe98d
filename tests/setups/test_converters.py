"""Every feature works with each of temporalio's header settings, and with external storage."""

import pytest
from temporalio.client import Client
from temporalio.common import HeaderCodecBehavior
from temporalio.converter import DataConverter, ExternalStorage
from temporalio.worker import Worker

from temporal_threads import ThreadsPlugin, fan_out_progress, for_each, thread
from temporal_threads.client.lookup import plain_client
from temporal_threads.observe.collect.queries import RunQuerier
from temporal_threads.observe.collect.timeline import gather_timeline
from temporal_threads.runtime import wire
from temporal_threads.threads import current
from temporal_threads.threads.child import parent_side
from tests.fanout.support import QUICKLY
from tests.observe.support import tree_of
from tests.setups.support import TOUR_ACTIVITIES, MemoryDriver, Reverse, take_the_tour, tour
from tests.support import LIGHT_RUNNER, ProgramRunner, mutex

ENCODING = DataConverter(payload_codec=Reverse())


def with_headers(behavior, converter=ENCODING):
    return pytest.param(
        {"data_converter": converter, "header_codec_behavior": behavior}, id=behavior.name
    )


async def lanes(client, handle):
    """Give the names of the activities on each lane that a history alone shows."""
    timeline = await gather_timeline(RunQuerier(client, 0.001), [await handle.describe()])
    (section,) = (each for each in timeline.sections if each.title == handle.id)
    return {
        f"{lane.path} {lane.name}": [bar.label for bar in lane.bars if bar.kind == "activity"]
        for lane in section.lanes.values()
        if lane.path in ("0.1", "0.2")
    }


async def tour_and_its_lanes(runner, client):
    async with runner.worker(tour, activities=TOUR_ACTIVITIES, workflow_runner=LIGHT_RUNNER):
        handle = await take_the_tour(runner)
    found = await lanes(client, handle)
    assert list(found) == ["0.1 reports_its_path", "0.2 reports_its_path"]
    assert all("where_am_i" in labels for labels in found.values())


@pytest.mark.slow
@pytest.mark.parametrize("temporal_options", [*map(with_headers, HeaderCodecBehavior)])
async def test_headers_reach_activities_children_and_a_reader_without_the_codec(runner):
    await tour_and_its_lanes(runner, plain_client(runner.client))


@pytest.mark.parametrize("temporal_options", [with_headers(HeaderCodecBehavior.CODEC)])
async def test_headers_that_an_older_worker_has_encoded_are_read_with_the_codec(
    runner, monkeypatch
):
    for module in (current, parent_side):
        monkeypatch.setattr(module, "wire", _WireOfTheRelease())
    await tour_and_its_lanes(runner, runner.client)


class _WireOfTheRelease:
    def __getattr__(self, name):
        return getattr(wire, name)

    def encode_header(self, message):
        return wire.encode(message).payload


STORE, OTHER_STORE = MemoryDriver(), MemoryDriver("other")
STORING = {
    "alone": DataConverter(external_storage=STORE.for_everything()),
    "with a codec and a selector": DataConverter(
        payload_codec=Reverse(),
        external_storage=ExternalStorage([OTHER_STORE, STORE], lambda *_: STORE, 0),
    ),
}


@pytest.mark.parametrize("temporal_options", [{"data_converter": c} for c in STORING.values()])
async def test_storage_that_takes_everything_gets_values_and_no_clear_message(runner):
    STORE.stored.clear()
    await tour_and_its_lanes(runner, plain_client(runner.client))
    assert STORE.stored and not OTHER_STORE.stored
    assert not any(wire.CLEAR.encode() in payload for payload in STORE.stored.values())
    histories = await runner.temporal.histories()
    assert not any(b"secret" in e.SerializeToString() for each in histories for e in each.events)


@thread
async def fans_out_under_a_lock() -> None:
    async with mutex().lock("r", 60):
        await for_each(ProgramRunner._gate, ["item"], **QUICKLY)


@pytest.mark.parametrize("temporal_options", [{"data_converter": STORING["alone"]}])
async def test_the_tree_and_progress_are_read_through_storage(runner):
    async with runner.running(fans_out_under_a_lock) as handle:
        await runner.seen("item")
        (progress,) = await fan_out_progress(runner.client, handle.id)
        assert progress.total == 1
        assert (await tree_of(handle, runner.client)).root.holds
        runner.open("item")
        await runner.result(handle)


async def test_storage_needs_the_plugin_on_the_client(temporal):
    client = Client(temporal.client.service_client, data_converter=STORING["alone"])
    with pytest.raises(ValueError, match="has to be on the client"):
        Worker(client, task_queue="q", workflows=[tour.workflow], plugins=[ThreadsPlugin()])
