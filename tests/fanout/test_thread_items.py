"""A fan-out over a ``@thread`` function runs each item as a child workflow."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import pytest
from temporalio import workflow
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.common import RetryPolicy, WorkflowIDReusePolicy
from temporalio.converter import PayloadConverter
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from temporal_threads import (
    ChildWorkflow,
    FanOutControl,
    LimitError,
    Variable,
    continue_as_new,
    current_thread,
    fan_out_progress,
    for_each,
    on_interrupt,
    paged,
    parallel_map,
    thread,
)
from temporal_threads.fanout import values
from temporal_threads.fanout.item_ids import check_template, item_id
from tests.fanout.scaled import LOW_LIMITS
from tests.fanout.support import COMMON, fan_out_runs, numbers
from tests.support import LIGHT_RUNNER, note, own_name, until

CONVERTER = PayloadConverter.default
SEEN = Variable("seen", list[str])


@dataclass
class Doc:
    key: str
    pages: int


async def approved():
    event = asyncio.Event()
    workflow.set_signal_handler("approve", event.set)
    await event.wait()


async def running(runner, workflow_id):
    """Wait for an item's workflow to start, and give its handle."""
    handle = runner.client.get_workflow_handle(workflow_id)

    async def started():
        try:
            return (await handle.describe()).status == Status.RUNNING
        except RPCError:
            return False

    await runner.temporal.unless_task_fails(until(started))
    return handle


@thread
async def revise(doc: Doc, extra: int, rounds: int = 1) -> Doc:
    if rounds:
        await approved()
        await continue_as_new(lambda: [doc, extra, rounds - 1])
    await SEEN.append(doc.key)
    return Doc(doc.key, doc.pages + extra)


@thread
async def revisions() -> tuple[list[Doc], list[str]]:
    SEEN.declare([])
    placement = ChildWorkflow(id=own_name() + "-{item.key}", memo={"team": "legal"})
    docs = await parallel_map(revise, [Doc("a", 1), Doc("b", 2)], 10, placement=placement)
    return docs, await SEEN.get()


async def test_an_item_is_a_thread_that_is_addressed_by_an_id_made_from_it(runner):
    async with runner.running(revisions) as handle:
        for key in "ba":
            item = await running(runner, f"{handle.id[:17]}-{key}")
            assert await (await item.describe()).memo() == {"team": "legal"}
            await item.signal("approve")
            await item.result()
        assert await runner.result(handle) == ([Doc("a", 11), Doc("b", 12)], ["b", "a"])


@thread
async def wait_if_chosen(n: int, chosen: list[int]) -> None:
    if n in chosen:
        await approved()


@thread
async def many(count: int, chosen: list[int]) -> int:
    report = await for_each(
        wait_if_chosen,
        paged(numbers, count, page_size=10),
        chosen,
        placement=ChildWorkflow(id=own_name() + "-item-{index}"),
        concurrency=12,
    )
    return report.succeeded


@pytest.mark.slow
async def test_items_outnumber_what_a_history_holds_while_some_wait(low_limits_runner):
    runner, count, chosen = low_limits_runner, 400, [0, 150, 399]
    options = {"activities": COMMON, "workflow_runner": LIGHT_RUNNER}
    async with runner.running(many, count, chosen, **options) as handle:

        async def all_others_ended():
            found = await fan_out_progress(runner.client, handle.id, max_items=0)
            return found and found[0].done == count - len(chosen)

        await runner.temporal.unless_task_fails(until(all_others_ended))
        for n in chosen:
            await (await running(runner, f"{handle.id[:17]}-item-{n}")).signal("approve")
        assert await runner.result(handle) == count
    started = Counter()
    parents = set()
    for history in await fan_out_runs(runner):
        first = history.events[0].workflow_execution_started_event_attributes
        parents.add(first.parent_workflow_execution.workflow_id)
        for event in history.events:
            started[event.child_workflow_execution_started_event_attributes.workflow_type.name] += 1
    assert started["wait_if_chosen"] == count
    assert len(parents - {handle.id}) > 1, "the first workflow's history could not hold them all"


@thread
async def render(n: int, size: int) -> str:
    return "x" * size


@thread
async def rendered(count: int, size: int) -> int:
    report = await for_each(
        render, range(count), size, placement=ChildWorkflow(), concurrency=count
    )
    return report.succeeded


async def test_results_that_nobody_wants_cannot_overflow_the_history(low_limits_runner):
    count, size = 20, 70_000
    assert count * size > LOW_LIMITS.history_bytes
    assert await low_limits_runner.run(rendered, count, size, workflow_runner=LIGHT_RUNNER) == count
    for history in await fan_out_runs(low_limits_runner):
        assert sum(event.ByteSize() for event in history.events) < LOW_LIMITS.history_bytes / 2


@thread
async def flaky(n: int) -> int:
    await note(f"try {n}")
    raise ApplicationError(f"bad {n}", non_retryable=n == 1)


@thread
async def retried(attempts: int) -> list[str]:
    options = {}
    if attempts:
        options["retry_policy"] = RetryPolicy(timedelta(milliseconds=10), maximum_attempts=attempts)
    placement = ChildWorkflow(id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE)
    report = await for_each(flaky, [0, 1], placement=placement, tolerated_failures=None, **options)
    return [str(failure.error) for failure in report.failures]


@pytest.mark.parametrize(("attempts", "tries"), [(0, 1), (3, 3)])
async def test_a_failed_item_runs_again_only_under_a_retry_policy(runner, attempts, tries):
    assert await runner.run(retried, attempts) == ["bad 0", "bad 1"]
    assert Counter(runner.trace) == {"try 0": tries, "try 1": 1}


@thread
async def retried_twice() -> list[str | None]:
    options = {
        "placement": ChildWorkflow(
            id=own_name() + "-{item}", id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE
        ),
        "retry_policy": RetryPolicy(timedelta(milliseconds=10), maximum_attempts=3),
        "tolerated_failures": None,
    }
    return [(await for_each(flaky, [1], **options)).failures[0].error.type for _ in range(2)]


async def test_a_retry_does_not_run_an_item_whose_id_was_rejected(runner):
    assert await runner.run(retried_twice) == [None, "WorkflowAlreadyStartedError"]
    assert runner.trace == ["try 1"]


@thread
async def own_path(n: int) -> str:
    return current_thread().path


@thread
async def paths(count: int) -> list[str]:
    return await parallel_map(own_path, range(count), placement=ChildWorkflow(), concurrency=1)


async def test_items_have_paths_of_their_own_through_continue_as_new(low_limits_runner):
    assert len({*await low_limits_runner.run(paths, 15, workflow_runner=LIGHT_RUNNER)}) == 15
    assert len(await fan_out_runs(low_limits_runner)) > 1


async def terminated_by_server(runner):
    return [
        history.workflow_id
        for history in await runner.temporal.histories()
        if history.events[-1].HasField("workflow_execution_terminated_event_attributes")
    ]


@thread
async def read_seen(n: int, catches: bool) -> None:
    with suppress(*[LimitError] * catches):
        await SEEN.get()


@thread
async def readers(catches: bool, earlier_events: int) -> str:
    SEEN.declare([])
    while workflow.info().get_current_history_length() < earlier_events:
        await asyncio.gather(*(workflow.sleep(0.001) for _ in range(20)))
    options = {"placement": ChildWorkflow(), "concurrency": 2, "tolerated_failures": None}
    try:
        await for_each(read_seen, range(1_000), catches, **options)
    except LimitError as error:
        return str(error)
    return "no error"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("catches", "earlier_events"), [(True, 0), (False, 300)], ids=["fan-out full", "caller full"]
)
async def test_items_that_use_a_variable_too_often_end_the_fan_out_in_good_order(
    low_limits_runner, catches, earlier_events
):
    runner = low_limits_runner
    error = await runner.run(readers, catches, earlier_events, workflow_runner=LIGHT_RUNNER)
    assert "read_seen() have used their ancestors' variables more often" in error
    assert await terminated_by_server(runner) == []


@thread
async def all_waiting(count: int) -> str:
    on_interrupt("stop", approved)
    placement = ChildWorkflow(id=own_name() + "-{item}")
    try:
        await for_each(wait_if_chosen, range(count), [*range(count)], placement=placement)
    except LimitError as error:
        return str(error)
    return "no error"


async def interrupt_once(runner, handle):
    """Pause the fan-out's thread and resume it, and say whether the fan-out still runs."""
    for signal, paused in [("stop", True), ("approve", False)]:
        with suppress(RPCError):
            await handle.signal(signal)
        while found := await fan_out_progress(runner.client, handle.id, max_items=0):
            if found[0].paused == paused:
                break
    return bool(found)


@pytest.mark.slow
async def test_pauses_that_fill_a_history_end_the_fan_out_in_good_order(low_limits_runner):
    runner, count = low_limits_runner, 15
    async with runner.running(all_waiting, count, workflow_runner=LIGHT_RUNNER) as handle:
        await running(runner, f"{handle.id[:17]}-{count - 1}")
        while await interrupt_once(runner, handle):
            pass
        assert "have been paused or interrupted more often" in await runner.result(handle)
    assert await terminated_by_server(runner) == []


@pytest.mark.slow
async def test_a_fan_out_with_the_most_children_that_it_may_have_takes_commands(low_limits_runner):
    runner, count = low_limits_runner, LOW_LIMITS.pending
    async with runner.running(all_waiting, count + 1, workflow_runner=LIGHT_RUNNER) as handle:
        await running(runner, f"{handle.id[:17]}-{count - 1}")
        control = FanOutControl(runner.client, handle.id)
        # The commands make the history long, and a hand-over due.
        for _ in range(6):
            await control.pause()
            await control.resume()
        for n in range(count + 1):
            await (await running(runner, f"{handle.id[:17]}-{n}")).signal("approve")
        assert await runner.result(handle) == "no error"


@thread
async def hold(key: str | None) -> None:
    await approved()


@thread
async def endings() -> list[str]:
    keys = ["terminated", "cancelled", "fine", "fine", None]
    report = await for_each(
        hold,
        keys,
        placement=ChildWorkflow(id=own_name() + "-{item}"),
        tolerated_failures=None,
        retry_policy=RetryPolicy(timedelta(milliseconds=10), maximum_attempts=2),
    )
    return [
        f"{keys[each.index]} {getattr(each.error, 'type', None) or type(each.error).__name__}"
        for each in report.failures
    ]


async def test_an_item_that_is_ended_from_outside_or_has_no_id_of_its_own_fails(runner):
    async with runner.running(endings) as handle:
        await (await running(runner, f"{handle.id[:17]}-terminated")).terminate()
        await (await running(runner, f"{handle.id[:17]}-cancelled")).cancel()

        async def four_failed():
            return (await fan_out_progress(runner.client, handle.id))[0].failed == 4

        await until(four_failed)
        await (await running(runner, f"{handle.id[:17]}-fine")).signal("approve")
        assert await runner.result(handle) == [
            "terminated TerminatedError",
            "cancelled CancelledError",
            "fine WorkflowAlreadyStartedError",
            "None ValueError",
        ]


@pytest.mark.parametrize(
    ("template", "item", "made"),
    [
        ("doc-{item}", "a{b}", "doc-a{b}"),
        ("doc-{item.key}-{index:03}", Doc("a", 1), "doc-a-007"),
        ("{item[1][id]}", (0, {"id": 5}), "5"),
        ("doc", 1, "doc-8"),
        ("{{doc}}", 1, "{doc}-8"),
    ],
)
def test_an_id_is_made_from_a_template(template, item, made):
    check_template(template)
    assert item_id(template, CONVERTER, values.serialize(CONVERTER, item), 7) == made


@pytest.mark.parametrize(
    ("template", "item", "message"),
    [
        ("doc-{}", 1, "has the field {}"),
        ("doc-{key}", 1, "has the field {key}"),
        ("doc-{item", 1, "is not a template"),
        ("doc-{item}", Doc("a", 1), "is a dict.*as in {item.key}"),
        ("doc-{item.title}", Doc("a", 1), "item 7: the item has no 'title'"),
        ("doc-{item.__class__}", "a", "the item has no '__class__'"),
        ("{item}", "x" * 1000, "1 to 990 bytes"),
    ],
)
def test_an_id_that_cannot_be_made_says_why(template, item, message):
    def make():
        check_template(template)
        item_id(template, CONVERTER, values.serialize(CONVERTER, item), 7)

    with pytest.raises(ValueError, match=message):
        make()
