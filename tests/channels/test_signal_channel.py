"""Signals as channels, within a run and across continue-as-new."""

import asyncio
import base64
from dataclasses import dataclass, replace

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, PayloadCodec

from temporal_threads import ChildWorkflow, go, on_interrupt, select, signal_channel, spawn, thread
from tests.support import LIGHT_RUNNER, events, gate, note


@dataclass
class Order:
    item: str


@thread
async def takes_orders(count: int) -> list[str]:
    await gate("closed")
    orders = signal_channel("order", Order)
    assert signal_channel("order", Order) is orders
    await note("open")
    return [(await orders.receive()).item for _ in range(count)]


@thread
async def shop(placement: str) -> list[str]:
    child = ChildWorkflow(id=f"{workflow.info().workflow_id}-child")
    return await spawn(takes_orders, 3, placement=child if placement == "child" else None)


async def test_early_signals_come_first_and_unreadable_ones_are_skipped(
    replaying_runner, placement, caplog
):
    async with replaying_runner.running(shop, placement) as handle:
        await replaying_runner.seen("closed")
        target = replaying_runner.client.get_workflow_handle(
            handle.id + "-child" * (placement == "child")
        )
        await target.signal("order", Order("early"))
        await target.signal("order", "secret")
        replaying_runner.open("closed")
        await replaying_runner.seen("open")
        await target.signal("order")
        await target.signal("order", args=[Order("two arguments"), "ignored"])
        await target.signal("order", Order("late"))
        assert await replaying_runner.result(handle) == ["early", "two arguments", "late"]
    assert caplog.text.count("Skipped a 'order' signal whose payload is not a Order") >= 2
    assert "secret" not in caplog.text


@workflow.defn
class Stream:
    @workflow.run
    async def run(self, read: list[int], runs_left: int) -> list[int]:
        numbers = signal_channel("n", int)
        for _ in range(5 if runs_left else 60 - len(read)):
            read.append(await numbers.receive())
        if not runs_left:
            return read
        # Signals keep coming while the exit waits for this thread.
        spawn(note, "last words")
        workflow.continue_as_new(args=[read, runs_left - 1])


async def test_signals_stream_in_across_four_continue_as_news(replaying_runner):
    async with replaying_runner.running(Stream, [], 4, workflow_runner=LIGHT_RUNNER) as handle:
        for n in range(60):
            await handle.signal("n", n)
        assert await replaying_runner.result(handle) == list(range(60))
    assert replaying_runner.trace == ["last words"] * 4


@workflow.defn
class Hoarder:
    """Each run does what the first word of its plan says."""

    @workflow.run
    async def run(self, plan: list[str]) -> list:
        step, *rest = plan
        await gate(f"{len(rest)} to go")
        if step == "read":
            words = signal_channel("word", str)
            await asyncio.sleep(0)
            return [[words.receive_nowait() for _ in range(len(words))], sorted(workflow.memo())]
        if step != "ignore":
            words = signal_channel("word", str)
        if step == "take one":
            await words.receive()
        if step == "return":
            await asyncio.sleep(0)
            return []
        if step == "upsert":
            workflow.upsert_memo({"upserted": 1})
        workflow.continue_as_new(rest, memo={"given": 1} if step == "give memo" else None)


async def hoard(runner, *runs, **options):
    """Start a Hoarder, and give each of its runs (step, *signals)."""
    handle = await runner.start(Hoarder, [step for step, *_ in runs], **options)
    for number, (_, *words) in enumerate(runs, 1):
        await runner.seen(f"{len(runs) - number} to go")
        for word in words:
            await handle.signal("word", word)
        runner.open(f"{len(runs) - number} to go")
    return handle


async def test_a_channel_stays_open_through_runs_that_do_not_open_it(replaying_runner):
    async with replaying_runner.worker(Hoarder):
        handle = await hoard(
            replaying_runner,
            ["open"],
            ["ignore", "a", "b"],
            ["take one", "c"],
            ["ignore", "d"],
            ["read", "e"],
        )
        assert (await replaying_runner.result(handle))[0] == ["b", "c", "d", "e"]


async def test_a_signal_that_was_read_is_not_carried_again(runner):
    async with runner.worker(Hoarder):
        handle = await hoard(runner, ["open", "a"], ["take one"], ["read"])
        assert (await runner.result(handle))[0] == []


@pytest.mark.parametrize(
    ("step", "keys"), [("upsert", ["started", "upserted"]), ("give memo", ["given"])]
)
async def test_carrying_leaves_the_users_memo_as_temporalio_would(runner, step, keys):
    async with runner.worker(Hoarder):
        handle = await hoard(runner, [step, "a"], ["read"], memo={"started": 1})
        words, memo = await runner.result(handle)
    assert words == ["a"]
    assert [key for key in memo if not key.startswith("temporal-threads")] == keys


async def test_a_workflow_that_returns_with_unread_signals_says_so(runner, caplog):
    async with runner.worker(Hoarder):
        await runner.result(await hoard(runner, ["return", "a", "b"]))
    assert "returned with unread signals: 2 on 'word'" in caplog.text


class Scrambler(PayloadCodec):
    """Grows a payload by a third, as one that encrypts to text does."""

    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": b"x"}, data=base64.b64encode(p.SerializeToString()[::-1]))
            for p in payloads
        ]

    async def decode(self, payloads):
        return [Payload.FromString(base64.b64decode(p.data)[::-1]) for p in payloads]


@pytest.mark.parametrize(
    "temporal_options",
    [{"data_converter": replace(DataConverter.default, payload_codec=Scrambler())}],
)
async def test_a_megabyte_is_carried_and_passes_the_codec(runner):
    words = ["secret" * 95_000] * 2
    async with runner.worker(Hoarder):
        handle = await hoard(runner, ["open", *words], ["read"])
        assert (await runner.result(handle))[0] == words
    (started,) = await events(handle, "workflow_execution_started")
    assert [p.metadata["encoding"] for p in started.memo.fields.values()] == [b"x"]
    for history in await runner.temporal.histories():
        stored = b"".join(event.SerializeToString() for event in history.events)
        assert b"secret" not in stored and base64.b64encode(b"secret") not in stored


@workflow.defn
class Background:
    @workflow.run
    async def run(self, first: bool) -> str:
        words = signal_channel("word", str)
        if not first:
            return await words.receive()

        async def consume():
            try:
                await select(words)
            finally:
                await gate("cleaning up")

        go(consume)
        await asyncio.sleep(0)
        workflow.continue_as_new(False)


async def test_a_receiver_cancelled_by_continue_as_new_takes_nothing(runner):
    async with runner.running(Background, True) as handle:
        await runner.seen("cleaning up")
        await handle.signal("word", "kept")
        runner.open("cleaning up")
        assert await runner.result(handle) == "kept"


@workflow.defn
class Misuses:
    def __init__(self):
        self._stop = signal_channel("stop")

    @workflow.signal
    def taken(self):
        pass

    @workflow.run
    async def run(self) -> list:
        words = signal_channel("word", str | None)
        for error, message, misuse in [
            (TypeError, "already open for", lambda: signal_channel("word", int)),
            (ValueError, "already has a handler", lambda: signal_channel("taken")),
            (ValueError, "already has a handler", lambda: on_interrupt("word", note)),
            (TypeError, "non-empty string", lambda: signal_channel(str)),
            (TypeError, "signal the workflow to send", lambda: words.send_nowait("a")),
            (TypeError, "stop receiving instead", words.close),
        ]:
            with pytest.raises(error, match=message):
                misuse()
        with pytest.raises(TypeError, match="signal the workflow to send"):
            await words.send("a")
        return [await self._stop.receive(), await words.receive()]


async def test_misuse_is_refused_and_a_signal_without_a_value_gives_none(runner):
    async with runner.running(Misuses) as handle:
        await handle.signal("word")
        await handle.signal("stop")
        assert await runner.result(handle) == [None, None]
