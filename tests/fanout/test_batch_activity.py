"""What the activity of a batch answers to a request, with no server and no workflow."""

import asyncio
import inspect
import logging
import operator
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count

import pytest
from temporalio import activity, exceptions
from temporalio.converter import PayloadConverter
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from temporal_threads import FanOutError, LimitError, per_batch, per_item
from temporal_threads.fanout import values
from temporal_threads.fanout.sizes import PayloadSizes
from temporal_threads.proto.fanout_pb2 import ActivitySpec, BatchRequest, BatchResult, RetrySpec
from temporal_threads.runtime import wire
from tests.fanout.support import CALLS

MAX_PAYLOAD = 1_500_000
SIZES = PayloadSizes(MAX_PAYLOAD)
CONVERTER = PayloadConverter.default
RETRY = RetrySpec(
    initial_seconds=1,
    coefficient=2,
    maximum_seconds=100,
    attempts=3,
    non_retryable_types=["OSError"],
)


def request(rows, indexes=(), total_seconds=0, **fields):
    packed = values.pack([values.serialize(CONVERTER, item) for item in rows], indexes)
    defaults = {
        "version": 2,
        "newer_items": packed,
        "item_seconds": 60,
        "slice_seconds": 60,
        "outcome_bytes": SIZES.batch,
        "value_bytes": SIZES.value,
        "item_options": ActivitySpec(retry=RETRY, schedule_to_close_seconds=total_seconds),
    }
    return wire.encode(BatchRequest(**defaults | fields))


async def run(fn, *args, **fields):
    answer = ActivityEnvironment().run(fn.activity, request(*args, **fields))
    answer = await answer if inspect.isawaitable(answer) else answer
    assert answer.payload.ByteSize() < MAX_PAYLOAD
    return wire.decode(answer, BatchResult)


def results(answer):
    return values.deserialize(CONVERTER, values.unpack(answer.results), None)


def failures(answer):
    packed = values.unpack_indexed(answer.failures)
    return {index: values.deserialize_failure(CONVERTER, each) for index, each in packed.items()}


def retries(answer):
    return [([*each.indexes], each.delay_seconds) for each in answer.retries]


@per_item
async def scripted(way: str | float) -> str:
    if way == "key":
        return activity.info().activity_id
    if way == "checkpoint":
        activity.heartbeat("half")
    if isinstance(way, float):
        raise ApplicationError("later", next_retry_delay=timedelta(seconds=way))
    raise OSError if way == "listed" else ValueError


async def test_retries_are_grouped_by_delay_under_the_items_real_indexes():
    items = ["key", "bad", 5.0, "listed", "bad", 5.01, "checkpoint", 50.0, "key"]
    answer = await run(scripted, items, range(10, 100, 10), first=10, first_run_id="run")
    assert (answer.version, answer.ran) == (2, 9)
    assert results(answer) == ["item-10-run", "item-90-run"]
    assert retries(answer) == [([20, 50], 1), ([30, 60], 5.01), ([70], 1), ([80], 50)]
    assert [*failures(answer)] == [40]
    assert [*values.unpack_indexed(answer.checkpoints)] == [70]


@pytest.mark.parametrize(
    ("earlier", "expected"),
    [
        ({"count": 5, "charged": 1}, [([0, 1], 2)]),
        ({"count": 2, "charged": 2}, []),
        ({"count": 1, "charged": 1, "seconds": 98.5}, []),
    ],
)
async def test_earlier_attempts_count_against_the_policy(earlier, expected):
    answer = await run(scripted, ["bad", "bad"], total_seconds=100, earlier=earlier)
    assert retries(answer) == expected
    assert [*failures(answer)] == ([] if expected else [0, 1])


async def test_an_item_near_its_deadline_does_not_wait_for_another():
    answer = await run(scripted, [5.0, 5.01], total_seconds=100, earlier={"seconds": 94.9})
    assert retries(answer) == [([0], 5), ([1], 5.01)]


async def test_many_failures_are_logged_in_a_few_lines(caplog):
    with caplog.at_level(logging.WARNING):
        answer = await run(scripted, ["bad"] * 1000)
    assert retries(answer) == [([*range(1000)], 1)]
    assert [bool(record.exc_info) for record in caplog.records] == [True, True, True, False]
    assert "1000 with ValueError" in caplog.records[-1].message


async def test_a_batch_stops_before_its_retries_need_too_many_activities():
    assert (await run(scripted, ["checkpoint"] * 100)).ran == 32


async def test_a_request_of_the_first_release_gets_its_failures_back():
    items = values.pack_all(CONVERTER, ["bad"] * 100)
    answer = await run(scripted, [], version=0, newer_items=b"", items=items, first=7)
    assert (answer.version, answer.ran, retries(answer)) == (0, 32, [])
    assert [*failures(answer)] == [*range(7, 39)]


@per_batch
def load(rows: list[int]) -> list[int]:
    CALLS.append(([*rows], activity.info().activity_id))
    if min(rows) < 0:
        rows.clear()
        raise ValueError("negative")
    # This outlasts the interval at which a batch looks at its slice.
    time.sleep(0.011)
    return rows


async def test_a_list_is_bisected_and_only_the_culprit_is_charged(calls):
    answer = await run(load, [0, 1, -2, 3, "unreadable", 5, 6, 7])
    lists = [[0, 1, -2, 3, 5, 6, 7], [0, 1, -2, 3], [0, 1], [-2, 3], [-2], [3], [5, 6, 7]]
    assert [rows for rows, _ in calls] == lists
    assert len({activity_id for _, activity_id in calls}) == len(lists)
    assert (answer.ran, answer.split_to, results(answer)) == (8, 0, [0, 1, 3, 5, 6, 7])
    assert retries(answer) == [([2, 4], 1)]


async def test_a_calls_id_is_the_same_only_for_the_same_items(calls):
    for indexes in ([1, 2, 9], [1, 3, 9], [1, 2, 9]):
        await run(load, [0, 0, 0], indexes)
    one, other, same = (activity_id for _, activity_id in calls)
    assert one == same != other


async def test_a_shutdown_hands_back_the_rest_of_a_bisection():
    environment = ActivityEnvironment()

    @per_batch
    def stops(rows: list[int]) -> list[int]:
        if min(rows) >= 0:
            environment.worker_shutdown()
        return load(rows)

    answer = environment.run(stops.activity, request([0, 1, -2, 3, 4, 5, 6, 7]))
    answer = wire.decode(answer, BatchResult)
    assert (answer.ran, answer.split_to, answer.interrupted) == (2, 4, False)


async def test_under_a_workers_rate_limit_an_activity_makes_one_call(calls):
    answer = await run(load, [0, 1, 2], rate_limited=True)
    assert (answer.ran, answer.rate_limited) == (3, False)
    with pytest.raises(ApplicationError, match="shorter lists: ValueError: negative"):
        await run(load, [0, -1], rate_limited=True)
    assert len(calls) == 2


@per_batch
async def hangs(rows: list[int]) -> None:
    if 1 in rows:
        await asyncio.Future()


async def test_a_call_that_times_out_is_bisected():
    answer = await run(hangs, [0, 1], item_seconds=0.3, earlier={"charged": 2})
    assert answer.ran == 2
    assert {n: type(e) for n, e in failures(answer).items()} == {1: exceptions.TimeoutError}


async def test_a_call_has_only_what_is_left_of_the_total_timeout():
    answer = await run(
        hangs, [1, 1], item_seconds=999, total_seconds=999, earlier={"seconds": 998.9}
    )
    assert [type(each) for each in failures(answer).values()] == [exceptions.TimeoutError] * 2


@per_batch
async def wordy(rows: list[int]) -> list[str | Exception]:
    return ["x" * 5000 if n else OSError(f"{at}:" + "x" * 5000) for at, n in enumerate(rows)]


async def test_many_large_failures_are_shortened_to_fit():
    failed = failures(await run(wordy, [0] * 3000, value_bytes=0))
    assert [error.message.split(":")[0] for error in failed.values()] == [*map(str, range(3000))]
    assert {error.type for error in failed.values()} == {"OSError"}


async def test_failures_lose_their_traces_before_their_messages_and_details():
    @per_batch
    def caught(rows: list[int]) -> list[Exception]:
        errors = []
        for n in rows:
            try:
                raise ApplicationError(f"row {n} is bad", n, non_retryable=True)
            except ApplicationError as error:
                errors.append(error)
        return errors

    answer = await run(caught, range(100), failure_bytes=10_000)
    first, *others = failed = failures(answer).values()
    assert len(answer.failures) <= 10_000
    assert [(e.message, *e.details) for e in failed] == [(f"row {n} is bad", n) for n in range(100)]
    assert first.failure.stack_trace
    assert not any(each.failure.stack_trace for each in others)


async def test_a_batch_of_items_stops_rather_than_shorten_its_failures():
    answer = await run(scripted, ["listed"] * 100, failure_bytes=10_000)
    assert 1 < answer.ran < 100
    assert all(each.failure.stack_trace for each in failures(answer).values())


async def test_results_that_do_not_fit_name_the_batch_size():
    with pytest.raises(LimitError, match="pass a batch_size below") as caught:
        await run(wordy, [1, 0] * 500)
    assert "wordy() returned for 1,000 items" in caught.value.message


@per_item(combine=operator.iadd)
def tally(n: int) -> Counter[str]:
    if n % 3 == 2:
        raise ValueError
    return Counter({str(n): 1})


@per_batch(combine=operator.iadd)
def tally_all(rows: list[int]) -> list[Counter[str]]:
    return [tally(n) for n in rows]


@pytest.mark.slow
@pytest.mark.parametrize("fn", [tally, tally_all])
def test_a_total_matches_the_report_wherever_a_cancel_is_raised(fn):
    """temporalio can raise a cancel in a thread at any line, so this does at each in turn."""

    def cancel_at(line):
        environment, lines = ActivityEnvironment(), count()

        def trace(frame, event, _):
            if "fanout" not in frame.f_code.co_filename:
                return None
            if event == "line" and next(lines) == line:
                activity._Context.current().cancelled_event.set()
                raise exceptions.CancelledError
            return trace

        def traced(batch):
            before = sys.gettrace()
            sys.settrace(trace)
            try:
                return fn.activity(batch)
            finally:
                sys.settrace(before)

        try:
            # An error from a trace function can leave its thread handling an exception for good.
            with ThreadPoolExecutor(1) as pool:
                answer = pool.submit(environment.run, traced, batch).result()
            return wire.decode(answer, BatchResult), next(lines) <= line
        except exceptions.CancelledError:
            return None, False

    batch, lengths = request(range(4), combines=True), set()
    logging.disable()
    try:
        for line in count():
            answer, past_the_end = cancel_at(line)
            if answer is not None:
                lengths.add(answer.ran)
                assert results(answer) == [{str(n): 1 for n in range(answer.ran) if n != 2}]
                assert retries(answer) == ([([2], 1)] if answer.ran > 2 else [])
            if past_the_end:
                break
    finally:
        logging.disable(logging.NOTSET)
    assert lengths == {1, 2, 3, 4}


async def test_subtotals_are_combined_without_items():
    subtotals = values.pack_all(CONVERTER, [{"a": 1}, {"a": 2, "b": 1}, {"b": 4}])
    answer = await run(tally, [], combines=True, subtotals=subtotals)
    assert (answer.ran, results(answer)) == (0, [{"a": 3, "b": 5}])


async def test_a_worker_without_the_combine_runs_no_item(calls):
    with pytest.raises(FanOutError, match=r"load\(\) has no combine= on the worker"):
        await run(load, [1, 2], combines=True)
    assert not calls
