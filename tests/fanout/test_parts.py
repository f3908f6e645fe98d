"""The parts of a fan-out that can be tested without a server."""

import asyncio
import os
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter
from temporalio.testing import ActivityEnvironment

from temporal_threads import compat
from temporal_threads.fanout import values
from temporal_threads.fanout.sizes import packed_size
from temporal_threads.fanout.workflow.backlog import Backlog, ItemRange
from temporal_threads.fanout.workflow.batching import MAX_BATCH, batch_size, record_speed
from temporal_threads.fanout.workflow.outbox import ResultOutbox
from temporal_threads.proto.fanout_pb2 import BatchRequest, BatchResult, FanOutState, ItemSpeed
from temporal_threads.runtime import wire
from tests.fanout.support import double

CONVERTER = DataConverter.default.payload_converter
BLOBS = st.lists(st.binary(min_size=1, max_size=40), max_size=30)


@given(BLOBS)
def test_packed_values_come_back_and_take_no_more_than_their_packed_size(blobs):
    indexes = range(2**32, 2**32 + len(blobs))
    packed = values.pack(blobs, indexes)
    assert values.unpack_indexed(packed) == dict(zip(indexes, blobs, strict=True))
    assert len(packed) <= packed_size(blobs) + 8


@given(st.lists(st.integers() | st.text() | st.booleans() | st.floats(-9, 9), max_size=4))
def test_the_shortcut_for_keys_cannot_be_told_from_the_default_converter(items):
    assert compat.json_shortcut(CONVERTER)
    payloads = CONVERTER.to_payloads(items)
    sent = [values.serialize(CONVERTER, item) for item in items]
    assert sent == [payload.SerializeToString(deterministic=True) for payload in payloads]
    for hint in (int, str):
        try:
            expected = CONVERTER.from_payloads(payloads, [hint] * len(items))
        except TypeError:
            with pytest.raises(TypeError):
                values.deserialize(CONVERTER, sent, hint)
        else:
            assert repr(values.deserialize(CONVERTER, sent, hint)) == repr(expected)


@given(BLOBS, st.lists(st.tuples(st.integers(1, 9), st.sampled_from("dsrcgh")), max_size=30))
def test_a_backlog_gives_each_item_once_whatever_is_split_retried_or_carried(blobs, moves):
    backlog, done = Backlog(), []
    backlog.add(ItemRange.starting_at(0, blobs))
    for count, move in [*moves, *[(9, "d")] * len(blobs)]:
        if move == "c":
            carried = backlog.carry()
            assert (
                wire.encode(FanOutState(pieces=carried)).payload.ByteSize()
                < backlog.size * 4 / 3 + 50
            )
            backlog = Backlog(carried)
        elif move == "h":
            successor = Backlog()
            while pieces := backlog.take_any(count * 50):
                for piece in pieces:
                    successor.add(ItemRange.from_carried(piece))
            assert (backlog.size, backlog.retry_count, backlog.retry_size) == (0, 0, 0)
            backlog = successor
        elif span := backlog.take_retry(2, count) or backlog.take(count, 100):
            assert len(span.items) <= min(count, span.max_batch or count)
            if move == "s":
                backlog.add(span.split())
            elif move == "r":
                backlog.add(ItemRange([span.first], span.items[:1], retry_at=1))
                backlog.add(span.after(1))
            elif move == "g":
                backlog.add(ItemRange([*span.indexes[::2]], span.items[::2], retry_at=1))
                done += zip(span.indexes[1::2], span.items[1::2], strict=True)
            else:
                done += zip(span.indexes, span.items, strict=True)
    assert sorted(done) == [*enumerate(blobs)]
    assert (backlog.item_count, backlog.size) == (0, 0)


@given(BLOBS)
def test_deliveries_hold_every_outcome_and_fit(blobs):
    outbox, received = ResultOutbox(60), {}
    outbox.add(range(len(blobs)), blobs)
    while outbox:
        part = values.unpack_indexed(outbox.take().results)
        assert 0 < packed_size([*part.values()]) <= 60
        received |= part
    assert (received, outbox.deliveries_needed) == (dict(enumerate(blobs)), 0)


@pytest.mark.parametrize(
    ("seconds", "result_bytes", "waiting", "size"),
    [
        (0.00001, 0, 10, MAX_BATCH),
        (0.01, 0, 10**6, 50),
        (0.01, 0, 2000, 20),
        (0.01, 0, 100, 10),
        (0.00001, 25_000, 10**6, 4),
        (0.3, 0, 10**6, 1),
        (60, 0, 10**6, 1),
    ],
)
def test_batch_sizes_follow_speed_result_size_and_idle_slots(seconds, result_bytes, waiting, size):
    speed = ItemSpeed()
    record_speed(speed, 1, seconds, result_bytes)
    assert batch_size(speed, waiting, 100, 100_000) == size


async def test_a_busy_event_loop_does_not_make_quick_items_look_slow(monkeypatch):
    """Otherwise a loaded worker would get smaller batches, and so more load."""
    clock, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(skipped))
    items = values.pack_all(CONVERTER, [1])
    request = wire.encode(BatchRequest(items=items, alone=True, item_seconds=60))

    async def run():
        asyncio.get_running_loop().call_soon(skipped.append, 10)
        return await double.activity(request)

    assert wire.decode(await ActivityEnvironment().run(run), BatchResult).seconds < 10


@pytest.mark.slow
@pytest.mark.parametrize("back_end", ["upb", "python"])
def test_a_payloads_bytes_are_the_same_on_every_protobuf_back_end(back_end):
    payload = Payload(metadata={"type": b"a", "type_version": b"b", "encoding": b"c"}, data=b"d")
    code = (
        "import sys; from temporal_threads.fanout.values import Payload, payload_bytes; "
        "sys.stdout.buffer.write(payload_bytes(Payload.FromString(sys.stdin.buffer.read())))"
    )
    written = subprocess.check_output(
        [sys.executable, "-c", code],
        input=payload.SerializeToString(),
        env=os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": back_end},
    )
    assert written == payload.SerializeToString(deterministic=True)
