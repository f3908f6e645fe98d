"""What the Web UI gets to show."""

import asyncio
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from temporalio import activity, workflow
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.converter import DataConverter

from temporal_threads import ChildWorkflow, Page, ThreadInfo, for_each, paged, spawn, thread
from temporal_threads.locks.table.policies import policy_for
from temporal_threads.locks.table.table import Table
from temporal_threads.observe import labels
from temporal_threads.observe.record.lock_table import lock_details
from temporal_threads.proto.locks_pb2 import Request, State, Ticket
from tests.locks.simulated_lock import CONFIG
from tests.observe.support import HOSTILE
from tests.support import MINUTE, gate, mutex, until

LONG = "my own words " * 15


@thread
async def idles() -> None:
    pass


async def does_one_of_each():
    options = {"start_to_close_timeout": MINUTE}
    await workflow.execute_activity("note", "a", **options)
    await workflow.execute_activity("note", "b", summary="*mine*", **options)
    await workflow.execute_activity("note", "c", summary=LONG, **options)
    await workflow.execute_local_activity("note", "d", **options)
    await workflow.sleep(0.001, summary="nap")
    await asyncio.sleep(0.002)
    with pytest.raises(TimeoutError):
        await workflow.wait_condition(lambda: False, timeout=0.003)
    await workflow.execute_child_workflow(idles.workflow.run, static_details="details")
    await spawn(idles, placement=ChildWorkflow(static_summary="own"))


@thread
async def labelled() -> None:
    workflow.set_current_details("the user's details")
    await spawn(does_one_of_each, name="worker")


async def details_of(client, workflow_id):
    handle = client.get_workflow_handle(workflow_id)
    metadata = await handle.query("__temporal_workflow_metadata", result_type=WorkflowMetadata)
    return metadata.current_details


async def test_activities_timers_and_children_name_their_thread_and_keep_the_users_words(runner):
    async with runner.running(labelled) as handle:
        await runner.result(handle)
        assert await details_of(runner.client, handle.id) == "the user's details"
    notes = [e.user_metadata for e in (await handle.fetch_history()).events]
    assert [json.loads(note.summary.data) for note in notes if note.summary.data] == [
        "thread 0.1 (worker)",
        "thread 0.1 (worker): *mine*",
        LONG,
        "thread 0.1 (worker)",
        "thread 0.1 (worker): nap",
        "thread 0.1 (worker): timer of 0.002 s",
        "thread 0.1 (worker): timer of 0.003 s",
        "thread 0.1 (worker): idles",
        "thread 0.1.1 (idles): own",
    ]
    assert [json.loads(note.details.data) for note in notes if note.details.data] == ["details"]


def sent(text):
    return DataConverter.default.payload_converter.to_payload(text).data


def rendered(markdown):
    """The kinds of inline markup, and the text that a reader sees."""
    tokens = MarkdownIt().enable("strikethrough").parse(markdown)
    inline = [child for token in tokens for child in token.children or ()]
    return {token.type for token in inline}, "".join(token.content for token in inline)


@settings(deadline=None, database=None, derandomize=True)
@given(st.text("`*_[]()<>!&#~\\:/. aw1-", min_size=1, max_size=30))
@example("www.example.com")
@example("__init__")
def test_a_name_stays_text_in_markdown_and_can_be_read_back(name):
    text = labels.summary(ThreadInfo.at("0.2", name), "mine")
    kinds, seen = rendered(text)
    assert kinds <= {"text", "code_inline"}
    assert seen.replace(" ", "") == f"thread0.2({name}):mine".replace(" ", "")
    read, own = labels.read_summary(text)
    assert (read.path, read.name.strip(), own) == ("0.2", name.strip(), "mine")


@pytest.mark.parametrize("name", [HOSTILE, "", "\ud800", "\U0001f9f5" * 1000], ids=ascii)
def test_a_summary_is_one_short_line_whatever_the_name(name):
    text = labels.summary(ThreadInfo.at("0" + ".1" * 500, name), None)
    assert text.isprintable()
    assert len(sent(text)) <= 200


def test_a_label_never_takes_the_users_own_summary_past_the_limit():
    own = "\u044f" * 60
    assert len(sent(own)) < 400
    assert labels.summary(ThreadInfo.at("0.2", "packer"), own) == own


@thread
async def fans_out() -> None:
    await for_each(marked_up, paged(one_page), start_to_close_timeout=MINUTE)


@activity.defn(name="**loud**")
async def marked_up(item: int) -> None: ...


@activity.defn
async def one_page(cursor: int | None, limit: int) -> Page[int, int]:
    return Page([1], None)


async def test_a_fan_outs_activity_name_stays_text(runner):
    async with runner.worker(fans_out, activities=[marked_up, one_page]):
        handle = await runner.start(fans_out)
        await runner.result(handle)
    notes = [e.user_metadata.summary.data for e in (await handle.fetch_history()).events]
    texts = [json.loads(note) for note in notes if b"loud" in note]
    assert texts
    assert all(rendered(text)[0] == {"text", "code_inline"} for text in texts)


def test_a_locks_details_list_only_the_head_of_its_queue():
    table = Table(State(next_token=7), CONFIG, policy_for)
    for n in range(3_000):
        request = Request(id=f"r{n}", run_id="run", timeout_ms=60_000)
        table.apply(Ticket(workflow_id=f"job{n}" if n != 2 else HOSTILE, request=request), 1_000)
    text = lock_details(table)
    assert text.splitlines()[:7] == [
        "**Held by**",
        "",
        "- workflow job0, token 7, since 1970-01-01 00:00:01 UTC, until 1970-01-01 00:01:01 UTC",
        "",
        "**Queue of 2,999**",
        "",
        "1. workflow job1, since 1970-01-01 00:00:01 UTC",
    ]
    assert text.endswith("job10, since 1970-01-01 00:00:01 UTC\n\nand 2,989 more")
    assert rendered(text)[0] == {"text", "code_inline", "strong_open", "strong_close"}


@thread
async def holds(name: str) -> None:
    async with mutex().lock("bot", 600):
        await gate(name)


async def test_a_lock_workflow_shows_its_holder_and_queue(runner):
    async def details_with(text):
        async def look():
            details = await details_of(runner.client, f"mutex:{runner.temporal.task_queue}:bot")
            return details if text in details else None

        return await until(look)

    async with runner.running(holds, "first") as first:
        await runner.seen("first")
        second = await runner.start(holds, "second")
        held, queue = (await details_with("Queue")).split("**Queue of 1**")
        assert first.id in held
        assert second.id in queue
        runner.open("first", "second")
        assert await details_with("Free") == "**Free**"
