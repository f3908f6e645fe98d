"""The ``replay`` command.

For speed it runs in this process. It can reach no server unless a test passes an address.
"""

import asyncio
import base64
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from temporalio.converter import DataConverter
from temporalio.worker import UnsandboxedWorkflowRunner

from temporal_threads.cli import main
from temporal_threads.cli.commands import replay
from temporal_threads.cli.history_files import BadHistory, read_history
from temporal_threads.testing import Harness
from temporal_threads_dev_server.program import find_program
from tests.cli.conftest import PROGRAMS
from tests.cli.programs import factories, shipping

CODE = str(PROGRAMS / "shipping.py")


@dataclass
class Saved:
    """The history of a finished run, as the SDK's ``to_json`` saves it."""

    workflow_id: str
    task_queue: str
    text: str

    @property
    def events(self):
        return json.loads(self.text)["events"]


async def run_once(address, **options):
    async with Harness.connect(address, **options) as temporal:
        temporal.replay_at_exit = False
        activities, runner = [shipping.pack, shipping.ship], UnsandboxedWorkflowRunner()
        async with temporal.worker([shipping.Shipping], activities, workflow_runner=runner):
            await temporal.run(shipping.Shipping.run, "café", id=f"{temporal.task_queue}-envío")
        [history] = await temporal.histories()
    return Saved(history.workflow_id, temporal.task_queue, history.to_json())


@pytest.fixture(scope="module")
async def saved(temporal_server):
    return await run_once(temporal_server.address)


@pytest.fixture(scope="module")
async def encoded(temporal_server):
    converter = DataConverter(payload_codec=factories.Reverse())
    return await run_once(temporal_server.address, data_converter=converter)


@pytest.fixture
def invoke(monkeypatch, capfd):
    def call(*words):
        monkeypatch.setattr(sys, "argv", ["temporal-threads", "replay", *words])
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capfd.readouterr()
        # This process's runtime, unlike the command's own, lets the native core log to stdout.
        return exit.value.code or 0, re.sub(r"(?m)^\x1b.*\n", "", out), err

    # Both have effects that would outlast the test: asyncio.run clears the event loop that the
    # async tests share, and show_logs adds a log handler.
    monkeypatch.setattr(asyncio, "set_event_loop", lambda loop: None)
    monkeypatch.setattr(replay, "show_logs", lambda brief: None)
    return call


def write(name, content):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return name


def changed(old, new):
    source = Path(CODE).read_text()
    assert old in source
    return write("changed.py", source.replace(old, new))


def test_it_reads_what_the_sdk_and_temporals_cli_save(invoke, saved, temporal_server):
    Path("saved").mkdir()
    write("saved/sdk.json", saved.text)
    show = [find_program(), "workflow", "show", "--address", temporal_server.address]
    show += ["--workflow-id", saved.workflow_id, "--output", "json"]
    Path("saved/cli.json").write_bytes(subprocess.check_output(show))
    assert invoke(CODE, "saved") == (
        0,
        "ok       saved/cli.json\nok       saved/sdk.json\n",
        "2 ok\n",
    )


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda e: json.dumps({"events": e}).encode("utf-16"), id="PowerShell's >"),
        pytest.param(lambda e: json.dumps({"events": e}).encode("utf-8-sig"), id="Notepad"),
        pytest.param(lambda e: json.dumps(e).encode(), id="a bare list"),
        pytest.param(lambda e: json.dumps({"history": {"events": e}}).encode(), id="the HTTP API"),
        pytest.param(lambda e: json.dumps({"events": e[::-1]}).encode(), id="newest first"),
    ],
)
def test_other_spellings_give_the_same_history(saved, save):
    Path("other.json").write_bytes(save(saved.events))
    history = read_history("other.json", None)
    assert history == read_history(write("sdk.json", saved.text), None)
    assert history.workflow_id == saved.workflow_id


@pytest.mark.parametrize(
    ("workflow_type", "status"), [("Shipping", "ok"), ("SomeoneElses", "unknown")]
)
def test_a_history_without_a_run_id_is_replayed(invoke, saved, workflow_type, status):
    events = saved.events
    start = events[0]["workflowExecutionStartedEventAttributes"]
    del start["originalExecutionRunId"], start["firstExecutionRunId"]
    start["workflowType"]["name"] = workflow_type
    _, out, _ = invoke(CODE, write("old.json", events), "--json")
    [verdict] = json.loads(out)["histories"]
    assert (verdict["status"], verdict["run_id"]) == (status, None)


def human_readable(events):
    """Rewrite the input payload as the Web UI's "Human Readable" download does."""
    [payload] = events[0]["workflowExecutionStartedEventAttributes"]["input"]["payloads"]
    payload["metadata"]["encoding"] = "json/plain"
    payload["data"] = json.loads(base64.b64decode(payload["data"]))
    return events


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda e: "", "it is empty"),
        (lambda e: "Progress:\n  ID  Time  Type", "not JSON .*--output json"),
        (lambda e: json.dumps(e)[:-9], "not JSON"),
        (lambda e: {"workflowExecutionInfo": {}}, 'no "events"'),
        (lambda e: [1], "entry 1 is not a history event"),
        (lambda e: [e[0], {**e[1], "eventTime": "noon"}], "entry 2 .* eventTime field"),
        (lambda e: e[1:], "event 1 is missing"),
        (lambda e: e[:4] + e[5:], "event 5 is missing"),
        (lambda e: e + e, "event 1 twice"),
        (lambda e: [e[0], {**e[1], "eventType": "TimerStarted"}], "event 2 lacks its type"),
        (lambda e: [{**e[1], "eventId": 1}], "not the start of a workflow"),
        (human_readable, 'as "Encoded"'),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(saved, spoil, said):
    with pytest.raises(BadHistory, match=said):
        read_history(write("bad.json", spoil(saved.events)), None)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("[pack, ship]", "[pack, pack]", "at event 11, ActivityTaskScheduled (ship): Activity"),
        ("[pack, ship]", "[pack]", "at event 11, ActivityTaskScheduled (ship): Complete"),
        ("[pack, ship]", "[pack, ship, Shipping.__name__]", "at event 17, WorkflowExecutionCom"),
    ],
)
def test_it_names_the_event_that_diverged(invoke, saved, old, new, said):
    status, out, _ = invoke(changed(old, new), write("h.json", saved.text))
    assert status == 1
    assert out.startswith(f"diverged h.json: {said}")
    assert out.count("\n") == 1


def test_a_bug_comes_with_the_users_own_frames(invoke, saved):
    status, out, err = invoke(changed("[pack, ship]", "[][0]"), write("h.json", saved.text))
    assert status == 1
    assert "at event 4, WorkflowTaskCompleted: IndexError: list index out of range" in out
    assert [line for line in err.splitlines() if "File " in line] == [
        f'  File "{Path("changed.py").resolve()}", line 20, in run'
    ]


def test_json_has_each_file_whatever_became_of_the_others(invoke, saved):
    files = [
        "absent.json",
        write("other.json", saved.text.replace('"Shipping"', '"Billing"')),
        write("new.json", saved.events[:2]),
        write("open.json", saved.events[:9]),
        write("whole.json", saved.text),
    ]
    status, out, _ = invoke(changed("[pack, ship]", "[pack]"), *files, "--json")
    report = json.loads(out)
    assert (status, report["ok"]) == (1, False)
    assert [(each["file"], each["status"]) for each in report["histories"]] == [
        *zip(files, ["unreadable", "unknown", "skipped", "ok", "diverged"], strict=True)
    ]
    last = report["histories"][-1]
    assert (last["workflow_id"], last["event_id"]) == (saved.workflow_id, 11)


def test_a_name_cannot_add_a_verdict(invoke, saved):
    file = write("a\nok       b.json", saved.text)
    assert invoke(CODE, file)[:2] == (0, "ok       a\\nok       b.json\n")


def test_a_history_without_its_workflow_id_takes_one(invoke, saved):
    events = saved.events
    del events[0]["workflowExecutionStartedEventAttributes"]["workflowId"]
    status, out, _ = invoke(CODE, write("old.json", events))
    assert status == 1
    assert "pass --workflow-id" in out
    assert invoke(CODE, "old.json", "--workflow-id", saved.workflow_id)[0] == 0
    status, _, err = invoke(CODE, write("new.json", saved.text), "--workflow-id", "another")
    assert (status, err.count("\n")) == (1, 1)
    assert "not 'another'" in err


def test_a_codec_needs_its_client_but_no_server(invoke, encoded):
    status, out, _ = invoke(CODE, write("h.json", encoded.text))
    assert status == 1
    assert "pass --client" in out
    factory = f"{PROGRAMS / 'factories.py'}:with_codec"
    assert invoke(CODE, "h.json", "--client", factory)[:2] == (0, "ok       h.json\n")


async def test_a_query_replays_the_servers_runs_in_any_locale(
    cli, saved, temporal_server, temporal_client, monkeypatch
):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    query = f"TaskQueue = '{saved.task_queue}'"
    while not (await temporal_client.count_workflows(query)).count:
        await asyncio.sleep(0.02)
    code = str(Path(changed("[pack, ship]", "[ship]")).resolve())
    command = await cli("replay", code, "--query", query, "--address", temporal_server.address)
    assert await command.finish() == 1
    assert re.fullmatch(rf"diverged {saved.workflow_id} \(run .*\): at event 5, .*\n", command.out)
    assert command.err.count("\n") == 1


def test_a_query_that_matches_nothing_is_no_pass(invoke, temporal_server):
    status, _, err = invoke(
        CODE, "--query", "WorkflowId = '-'", "--address", temporal_server.address
    )
    assert status == 1
    assert "nothing was checked" in err


@pytest.mark.parametrize(
    "words",
    [
        [CODE],
        [CODE, "h.json", "--query", "q"],
        ["a.json", "b.json"],
        [CODE, "h.json", "--limit", "1"],
    ],
)
def test_a_usage_error_is_one_line(invoke, words):
    status, _, err = invoke(*words)
    assert (status, err.count("\n")) == (2, 1)
