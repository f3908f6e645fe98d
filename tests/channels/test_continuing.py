"""No message is lost at continue-as-new, whatever the run waits for and however many there are."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pytest
from temporalio import workflow
from temporalio.client import WorkflowUpdateFailedError, WorkflowUpdateStage
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError
from temporalio.worker import Interceptor, WorkflowInboundInterceptor, WorkflowOutboundInterceptor

from temporal_threads import (
    ChildWorkflow,
    ThreadFailedError,
    Variable,
    continue_as_new,
    go,
    on_interrupt,
    scope,
    signal_channel,
    spawn,
    thread,
)
from tests.fanout.scaled import low_limits_runner, low_limits_server  # noqa: F401
from tests.support import events, forever, gate, mutex, note, until

# ruff: noqa: F811

WAITS = ["thread", "child thread", "go's clean-up", "scope", "lock block", "handler"]
CALLS = Variable("calls", int)


@dataclass
class Entry:
    text: str


@thread
async def holds_up() -> None:
    await gate("ending")


async def cleans_up_slowly():
    try:
        await forever()
    finally:
        await holds_up()


@workflow.defn
class Ledger:
    """Its first run continues as new with a copy of its entries, and is held up in doing so."""

    @workflow.run
    async def run(self, entries: list[str], wait: str, late: bool) -> list[str]:
        self.entries, self.closed = entries, False
        CALLS.declare(0)
        if not wait:
            await workflow.wait_condition(lambda: self.closed)
            return self.entries

        async def leave():
            if late:
                await continue_as_new(lambda: [self.entries, "", late])
            workflow.continue_as_new(args=[list(self.entries), "", late])

        match wait:
            case "thread" | "child thread":
                spawn(holds_up, placement=ChildWorkflow() if wait == "child thread" else None)
            case "go's clean-up":
                go(cleans_up_slowly)
                await asyncio.sleep(0)
            case "scope" | "lock block":
                async with scope() if wait == "scope" else mutex().lock("r", 60):
                    spawn(holds_up)
                    await leave()
            case "handler":
                await workflow.wait_condition(lambda: CALLS.peek() > 0)
        await leave()

    @workflow.signal
    def add(self, entry: Entry) -> None:
        self.entries.append(entry.text)

    @workflow.signal(dynamic=True)
    def anything(self, name: str, args: Sequence[RawValue]) -> None:
        values = workflow.payload_converter().from_payloads([arg.payload for arg in args])
        self.entries.append(f"{name}{values}")

    @workflow.signal
    def close(self) -> None:
        self.closed = True

    @workflow.update
    def put(self, entry: Entry) -> None:
        self.entries.append(entry.text)

    @workflow.update
    async def put_later(self, text: str) -> None:
        await workflow.sleep(0.01)
        self.entries.append(text)

    @workflow.update
    async def put_slowly(self) -> None:
        await CALLS.add(1)
        await holds_up()
        self.entries.append("slow")


async def acknowledged(update, refusal="ContinuingAsNew"):
    try:
        await update
    except WorkflowUpdateFailedError as failure:
        assert failure.cause.type == refusal
        return False
    return True


async def next_run(handle):
    async def continued():
        return (await handle.describe()).run_id != handle.result_run_id

    await until(continued)


@pytest.mark.slow
@pytest.mark.parametrize("late", [False, True], ids=["arguments", "lambda"])
@pytest.mark.parametrize("wait", WAITS)
async def test_every_acknowledged_message_counts_once_and_in_order(runner, wait, late):
    async with runner.running(Ledger, [], wait, late) as handle:
        if wait == "handler":
            accepted = WorkflowUpdateStage.ACCEPTED
            slow = await handle.start_update(Ledger.put_slowly, wait_for_stage=accepted)
        await runner.seen("ending")
        await handle.signal(Ledger.add, Entry("a"))
        await handle.signal("other", args=[1, "x"])
        assert await acknowledged(handle.execute_update(Ledger.put, Entry("u"))) == late
        await handle.signal(Ledger.add, Entry("b"))
        expected = ["a", "other[1, 'x']", *["u"] * late, "b"]
        runner.open("ending")
        if wait == "handler":
            assert await acknowledged(slow.result(), "UpdateOutcomeUnknown") == late
            expected += ["slow"] * late
        await next_run(handle)
        await handle.signal(Ledger.add, Entry("c"))
        await handle.signal(Ledger.close)
        assert await runner.result(handle) == [*expected, "c"]


async def test_updates_replay_that_find_a_run_with_held_signals_on_a_new_worker(runner):
    """A worker without the run in its cache merges an empty first task with an update's task."""

    async def idle():
        return await events(handle, "workflow_task_completed")

    async with runner.running(Ledger, [], "thread", False) as handle:
        await runner.seen("ending")
        await handle.signal(Ledger.add, Entry("a"))
        runner.open("ending")
        await next_run(handle)
        await until(idle)
    updates = [await runner.queue_update(handle, "put_later", name) for name in ("first", "second")]
    async with runner.worker(Ledger):
        await runner.temporal.unless_task_fails(asyncio.gather(*updates))
        await handle.signal(Ledger.close)
        assert sorted(await runner.result(handle)) == ["a", "first", "second"]
    await runner.temporal.replay()


@workflow.defn
class Hops:
    """Continues as new after every few signals, and always has a thread to wait for."""

    @workflow.init
    def __init__(self, seen: list[int], total: int) -> None:
        self.seen = list(seen)

    @workflow.run
    async def run(self, seen: list[int], total: int) -> list[int]:
        await workflow.wait_condition(lambda: len(self.seen) >= min(len(seen) + 5, total))
        if len(self.seen) == total:
            return self.seen
        spawn(note, "hop")
        workflow.continue_as_new(args=[list(self.seen), total])

    @workflow.signal
    def add(self, number: int, padding: str) -> None:
        self.seen.append(number)


async def test_signals_that_never_pause_stay_in_order(replaying_runner):
    async with replaying_runner.running(Hops, [], 60) as handle:
        for number in range(60):
            await handle.signal(Hops.add, args=[number, ""])
        assert await replaying_runner.result(handle) == list(range(60))
    assert "hop" in replaying_runner.trace


async def test_held_signals_that_pass_a_payload_go_through_pages(low_limits_runner):
    runner = low_limits_runner
    async with runner.running(Ledger, [], "thread", False) as handle:
        await runner.seen("ending")
        for number in range(20):
            await handle.signal("big", args=[number, "x" * 10_000])
        runner.open("ending")
        await next_run(handle)
        await handle.signal(Ledger.add, Entry("last"))
        # Its result is too large for this server, which is as good a way to see it all arrive.
        await handle.signal(Ledger.close)
        error = await runner.error(handle)
    expected = [f"big[{number}, '{'x' * 10_000}']" for number in range(20)] + ["last"]
    (size,) = {p.ByteSize() for p in await runner.client.data_converter.encode([expected])}
    assert f"would take {size:,} bytes" in error.message


@thread
async def reads_a_few_in_each_run(seen: list[int], total: int) -> list[int]:
    orders = signal_channel("order", str)
    if not seen:
        await gate("burst")
    for _ in range(7):
        seen.append(int(await orders.receive()))
        if len(seen) == total:
            return seen
    workflow.continue_as_new(args=[seen, total])


async def test_a_backlog_of_many_payloads_is_read_once_and_in_order(low_limits_runner):
    runner = low_limits_runner
    async with runner.running(reads_a_few_in_each_run, [], 50) as handle:
        for number in range(50):
            # One of them is nearly as large as a signal can be.
            await handle.signal("order", str(number).ljust(95_000 if number == 20 else 10_000))
            if number == 30:
                runner.open("burst")
        assert await runner.result(handle) == list(range(50))

        async def pages_have_ended():
            histories = await runner.temporal.histories()
            pages = [h for h in histories if h.workflow_id.startswith("temporal-threads.signal-p")]
            ended = "workflow_execution_completed_event_attributes"
            return len(pages) > 5 and all(h.events[-1].HasField(ended) for h in pages)

        await until(pages_have_ended)


@workflow.defn
class ChangesItsMind:
    def __init__(self):
        self.seen = []

    @workflow.run
    async def run(self) -> list[str]:
        async def fails_later():
            await gate("ending")
            raise ApplicationError("no")

        with suppress(ThreadFailedError):
            async with scope():
                spawn(fails_later)
                workflow.continue_as_new()
        await workflow.wait_condition(lambda: len(self.seen) == 2)
        return self.seen

    @workflow.signal
    def add(self, text: str) -> None:
        self.seen.append(text)


async def test_held_signals_are_delivered_if_a_failure_replaces_the_request(replaying_runner):
    async with replaying_runner.running(ChangesItsMind) as handle:
        await replaying_runner.seen("ending")
        await handle.signal("add", "held")
        await until(lambda: events(handle, "marker_recorded"))
        replaying_runner.open("ending")
        await handle.signal("add", "later")
        assert await replaying_runner.result(handle) == ["held", "later"]


@workflow.defn
class CleansUpByItself:
    @workflow.run
    async def run(self, seen: list[str], then: str) -> list[str]:
        self.seen = seen
        CALLS.declare(0)
        if then:
            with suppress(ApplicationError):
                try:
                    workflow.continue_as_new(args=[[], ""])
                finally:
                    await gate("ending")
                    if then == "fails":
                        raise ApplicationError("no")
        await note("going on")
        await workflow.wait_condition(lambda: len(self.seen) == 2)
        return self.seen

    @workflow.signal
    def add(self, text: str) -> None:
        self.seen.append(text)


@pytest.mark.parametrize("then", ["continues", "fails"])
async def test_signals_during_the_run_methods_own_finally_are_not_lost(replaying_runner, then):
    async with replaying_runner.running(CleansUpByItself, [], then) as handle:
        await replaying_runner.seen("ending")
        await handle.signal("add", "held")
        await until(lambda: events(handle, "marker_recorded"))
        replaying_runner.open("ending")
        await replaying_runner.seen("going on")
        await handle.signal("add", "later")
        assert await replaying_runner.result(handle) == ["held", "later"]


@workflow.defn
class NeedsItsSignals:
    def __init__(self):
        self.approved = False

    @workflow.run
    async def run(self, needs: str) -> str:
        async def waits():
            on_interrupt("interrupt", self.approve_async)
            await note("waiting")
            if needs == "channel":
                await signal_channel("channel").receive()
            else:
                await workflow.wait_condition(lambda: self.approved)

        if not needs:
            return "continued"
        spawn(waits)
        workflow.continue_as_new("")

    async def approve_async(self):
        self.approved = True

    @workflow.signal
    def handler(self) -> None:
        self.approved = True


@pytest.mark.parametrize("needs", ["channel", "interrupt"])
async def test_channels_and_interrupts_still_deliver(runner, needs):
    async with runner.running(NeedsItsSignals, needs) as handle:
        await runner.seen("waiting")
        await handle.signal(needs)
        assert await runner.result(handle) == "continued"


@pytest.mark.tuning(held_signal_seconds=0.1)
async def test_a_thread_that_waits_for_a_held_signal_fails_the_task_and_names_the_fix(runner):
    async with runner.running(NeedsItsSignals, "handler") as handle:
        await runner.seen("waiting")
        await handle.signal("handler")
        assert "continue_as_new(lambda: [...])" in str(await runner.temporal.task_failure())


@thread
async def misuses_it(how: str) -> None:
    match how:
        case "list":
            await continue_as_new([how])
        case "option":
            await continue_as_new(list, task_que="other")
        case "result":
            await continue_as_new(lambda: how)
        case "thread":
            await spawn(continue_as_new, list)


@pytest.mark.parametrize(
    ("how", "text"),
    [
        ("list", "takes a function"),
        ("option", "task_que"),
        ("result", "must return a list"),
        ("thread", "only the entrypoint"),
    ],
)
async def test_misuse_of_the_lambda_form_is_named(runner, how, text):
    assert text in str(await runner.bug(misuses_it, how))


class Stamps(Interceptor):
    def workflow_interceptor_class(self, input):
        class Outbound(WorkflowOutboundInterceptor):
            def continue_as_new(self, input):
                super().continue_as_new(replace(input, memo={**(input.memo or {}), "stamp": 1}))

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound):
                super().init(Outbound(outbound))

        return Inbound


@thread
async def keeps_its_memo(again: bool) -> list[str]:
    signal_channel("unused")
    if again:
        workflow.continue_as_new(False)
    return sorted(key for key in workflow.memo() if not key.startswith("temporal-threads"))


async def test_an_interceptor_that_adds_to_the_memo_does_not_lose_the_rest(runner):
    async with runner.worker(keeps_its_memo, interceptors=[Stamps()]):
        handle = await runner.start(keeps_its_memo, True, memo={"owner": "ada"})
        assert await runner.result(handle) == ["owner", "stamp"]
