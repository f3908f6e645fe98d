"""No name or payload in a history makes ``replay``, ``tree`` or ``timeline`` load any code."""

import json

import pytest
from temporalio import activity
from temporalio.api.history.v1 import History
from temporalio.client import WorkflowFailureError, WorkflowHistory
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner

from temporal_threads.observe.collect.history import LEASES_HEADER, THREAD_HEADER
from temporal_threads.observe.collect.queries import RunQuerier
from temporal_threads.observe.collect.timeline import gather_timeline
from tests.cli.programs.planting import Planting
from tests.planted import CLASS, NAMES, PAYLOADS


@pytest.fixture(autouse=True)
def nothing_is_imported(planted):
    yield
    assert not planted.exists()


@activity.defn(name=CLASS)
async def fails() -> None:
    raise ApplicationError("planted text", type=CLASS)


@pytest.fixture
async def handle(temporal):
    """A closed run, with the planted class as its thread's name, activity and failure types."""
    async with temporal.worker([Planting], [fails], workflow_runner=UnsandboxedWorkflowRunner()):
        handle = await temporal.start(Planting.run, CLASS)
        with pytest.raises(WorkflowFailureError):
            await temporal.result(handle)
    return handle


async def copy_of_events(handle):
    return History(events=(await handle.fetch_history()).events).events


async def replayed(cli, folder, histories):
    folder.mkdir()
    for number, events in enumerate(histories):
        (folder / f"{number}.json").write_text(WorkflowHistory("", events).to_json())
    command = await cli("replay", "planting.py", str(folder), "--json")
    assert await command.finish() == 1, command.err
    return json.loads(command.out)["histories"]


async def test_replay_takes_a_workflow_type_only_from_the_named_module(cli, handle, tmp_path):
    histories = [await copy_of_events(handle) for _ in ("unchanged", *NAMES)]
    for events, name in zip(histories[1:], NAMES, strict=True):
        events[0].workflow_execution_started_event_attributes.workflow_type.name = name
    verdicts = await replayed(cli, tmp_path / "saved", histories)
    assert [each["status"] for each in verdicts] == ["ok", *["unknown"] * len(NAMES)]


async def test_replay_loads_no_class_that_a_payload_names(cli, handle, tmp_path):
    histories = [await copy_of_events(handle) for _ in PAYLOADS]
    for events, payload in zip(histories, PAYLOADS, strict=True):
        events[0].workflow_execution_started_event_attributes.input.payloads[0].CopyFrom(payload)
    verdicts = await replayed(cli, tmp_path / "saved", histories)
    assert [each["status"] for each in verdicts] == ["diverged"] * len(PAYLOADS)


@pytest.mark.slow
async def test_tree_and_timeline_show_names_as_text(cli, handle, temporal_server, tmp_path):
    options = (handle.id, "--replay", "planting.py", "--address", temporal_server.address)
    tree = await cli("tree", *options, "--json")
    timeline = await cli("timeline", *options, "-o", str(tmp_path / "page.html"))
    assert (await tree.finish(), await timeline.finish()) == (0, 0), tree.err + timeline.err
    root = json.loads(tree.out)["thread"]
    assert root["failure"] == {"type": CLASS, "message": "planted text"}
    assert [child["name"] for child in root["children"]] == [CLASS]
    assert (tmp_path / "page.html").read_text().count(f'"failure":"{CLASS}: planted text"') == 2


async def test_tree_replays_only_the_types_in_the_named_module(cli, temporal, temporal_server):
    handle = await temporal.start(CLASS)
    options = ("--replay", "planting.py", "--address", temporal_server.address)
    command = await cli("tree", handle.id, *options)
    assert await command.finish() == 1
    assert f"has the type {CLASS}: add its module with --replay" in command.err


@pytest.mark.parametrize("payload", PAYLOADS, ids=lambda each: each.metadata["encoding"].decode())
async def test_the_timeline_loads_no_class_that_a_summary_header_or_failure_names(
    handle, temporal, monkeypatch, payload
):
    events = await copy_of_events(handle)
    [scheduled] = [e for e in events if e.HasField("activity_task_scheduled_event_attributes")]
    [failed] = [e for e in events if e.HasField("activity_task_failed_event_attributes")]
    scheduled.user_metadata.summary.CopyFrom(payload)
    header = scheduled.activity_task_scheduled_event_attributes.header
    for name in (THREAD_HEADER, LEASES_HEADER):
        header.fields[name].CopyFrom(payload)
    failure = failed.activity_task_failed_event_attributes.failure
    failure.application_failure_info.details.payloads.append(payload)

    async def forged_events(self):
        for event in events:
            yield event

    with monkeypatch.context() as patch:
        patch.setattr(type(handle), "fetch_history_events", forged_events)
        timeline = await gather_timeline(
            RunQuerier(temporal.client, 0.1), [await handle.describe()]
        )
    [bar] = timeline.sections[0].lanes["0"].bars
    assert (bar.label, bar.details) == (CLASS, [])
    assert bar.failure == "a failure that this client cannot decode"
