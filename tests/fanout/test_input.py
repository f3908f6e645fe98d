"""Input that would never end, or could not all be sent, is refused before it does harm."""

import asyncio
from collections import Counter
from dataclasses import dataclass

import pytest
from temporalio import activity

from temporal_threads import (
    LimitError,
    Page,
    ThreadsError,
    for_each,
    paged,
    parallel_map,
    per_item,
    thread,
)
from temporal_threads.fanout.workflow.seen_pages import record_page
from temporal_threads.proto.fanout_pb2 import ItemPage, SeenPages
from tests.fanout.scaled import LOW_LIMITS
from tests.fanout.support import CALLS, QUICKLY, double, fan_out_runs
from tests.support import LIGHT_RUNNER

# For each cursor, the items and the next cursor.
ENDLESS = {
    "an empty token at the end": {None: ([0, 1], ""), "": ([0, 1], "")},
    "stuck": {None: ([0], "a"), "a": ([1], "a")},
    "back to the start": {None: ([0], "a"), "a": ([1], ""), "": ([0], "a")},
    "a cycle": {None: ([0], "a"), "a": ([1], "b"), "b": ([2], "a")},
    "a cycle with empty pages": {None: ([], "a"), "a": ([1], "b"), "b": ([], "a")},
    "a cycle over several runs": {
        None: ([0], "1"),
        **{f"{n}": ([n], f"{n % 20 + 1}") for n in range(1, 21)},
    },
}
# The pages that the loader returns in turn, whatever its cursor.
RIGHT = {
    "scroll": [([0], "s"), ([1], "s"), ([2], "s"), ([], None)],
    "polling": [([0], "a"), ([], "a"), ([], "a"), ([1], "b"), ([], "b"), ([], None)],
    "equal pages": [([7], "a"), ([7], "b"), ([7], None)],
}
ASKED = Counter()


@activity.defn
async def scripted(cursor: str | None, limit: int, case: str) -> Page[int, str]:
    ASKED[case] += 1
    return Page(*(ENDLESS[case][cursor] if case in ENDLESS else RIGHT[case][ASKED[case] - 1]))


@thread
async def load(case: str) -> list[int] | str:
    try:
        return await parallel_map(double, paged(scripted, case), **QUICKLY)
    except ThreadsError as error:
        return error.message


LOADING = {"activities": [scripted, double.activity], "workflow_runner": LIGHT_RUNNER}


@pytest.mark.parametrize("case", ENDLESS)
async def test_a_repeated_page_is_refused_before_it_runs(low_limits_runner, calls, case):
    message = await low_limits_runner.run(load, case, **LOADING)
    assert message.startswith("scripted() has returned the same items and the same next_cursor")
    assert len(calls) == len(set(calls))
    assert (len(await fan_out_runs(low_limits_runner)) > 1) == ("several runs" in case)


@pytest.mark.parametrize("case", RIGHT)
async def test_a_cursor_or_a_page_alone_may_repeat(runner, case):
    ASKED.clear()
    doubled = await runner.run(load, case, **LOADING)
    assert doubled == [2 * n for items, _ in RIGHT[case] for n in items]


@pytest.mark.parametrize(
    ("count", "back_to", "most_repeats"), [(5000, 0, 0), (5000, 4951, 0), (5000, 1025, 127)]
)
def test_a_cycle_of_any_length_is_found_in_bounded_memory(count, back_to, most_repeats):
    seen = SeenPages()

    def record(n):
        return record_page(seen, ItemPage(items=b"%d" % n, cursor=b"next"), 800)

    assert not any(map(record, range(count)))
    assert len(seen.recent + seen.sampled) <= 800
    assert any(map(record, range(back_to, back_to + most_repeats + 1)))


@dataclass
class Document:
    parts: list[str]


@per_item
async def take(item) -> None:
    CALLS.append(None)


def texts(count, size):
    return [f"{n}".ljust(size) for n in range(count)]


HISTORY = LOW_LIMITS.history_bytes
TOO_LARGE = {
    "strings": lambda: texts(HISTORY // 1000, 1000),
    "bytes": lambda: [text.encode() for text in texts(HISTORY // 1200, 1000)],
    "records": lambda: [Document([text]) for text in texts(HISTORY // 1000, 1000)],
    "small ones first": lambda: [*range(5000), *texts(40, HISTORY // 40)],
    "an endless range": lambda: range(10**15),
    "one large item, last": lambda: [*range(5000), "x" * LOW_LIMITS.payload_bytes],
}


@thread
async def too_large(case: str, keep_results: bool) -> str:
    with pytest.raises(LimitError) as caught:
        await (parallel_map if keep_results else for_each)(take, TOO_LARGE[case](), **QUICKLY)
    return caught.value.message


TAKING = {"activities": [take.activity], "workflow_runner": LIGHT_RUNNER}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "keep_results"), [*((case, False) for case in TOO_LARGE), ("strings", True)]
)
async def test_a_sequence_that_cannot_fit_is_refused_before_any_item_runs(
    low_limits_runner, case, keep_results
):
    message = await low_limits_runner.run(too_large, case, keep_results, **TAKING)
    assert ("item 5000" if "one large" in case else "paged()") in message
    assert await fan_out_runs(low_limits_runner) == []


@thread
async def side_by_side(count: int, size: int, calls: int) -> list[int | None]:
    each = [for_each(take, texts(count, size), **QUICKLY) for _ in range(calls)]
    ends = await asyncio.gather(*each, return_exceptions=True)
    return [None if isinstance(end, LimitError) else end.succeeded for end in ends]


@pytest.mark.slow
async def test_a_sequence_that_just_fits_runs(low_limits_runner):
    count = HISTORY // 32_000
    assert await low_limits_runner.run(side_by_side, count, 20_000, 1, **TAKING) == [count]


async def test_of_two_that_do_not_fit_together_one_is_refused_whole(low_limits_runner, calls):
    count = HISTORY // 48_000
    ends = await low_limits_runner.run(side_by_side, count, 20_000, 2, **TAKING)
    assert set(ends) == {count, None}
    assert len(calls) == count


@pytest.mark.full_size
async def test_fifty_megabytes_are_refused_without_a_deadlock(runner, calls):
    assert await runner.run(side_by_side, 50_000, 1000, 1, **TAKING) == [None]
    assert calls == []
