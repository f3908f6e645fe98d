"""``map_reduce`` counts each item once, and says so if results cannot be combined."""

import asyncio
import math
import operator
from collections import Counter
from dataclasses import dataclass

import pytest
from temporalio import activity
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    FanOutError,
    LimitError,
    ThreadsError,
    map_reduce,
    paged,
    per_batch,
    per_item,
    thread,
)
from tests.fanout.executors import in_a_process, in_threads
from tests.fanout.support import CALLS, QUICKLY, fan_out_runs, numbers
from tests.support import LIGHT_RUNNER, until


@per_item(combine=operator.add)
async def bit(n: int) -> int:
    """Give a bit of the item's own, so that a total shows which items it has, and how often."""
    if activity.info().attempt <= n % 3:
        raise ValueError
    return 1 << n


@per_batch(combine=operator.add)
async def bits(rows: list[int]) -> list[int | Exception]:
    if len(rows) > 1 and 13 in rows:
        raise ValueError
    return [ValueError() if activity.info().attempt <= n % 3 else 1 << n for n in rows]


@thread
async def all_bits(in_lists: bool, count: int, page_size: int) -> bool:
    source = paged(numbers, count, page_size=page_size)
    fn = bits if in_lists else bit
    total = await map_reduce(fn, source, initial=1 << count, batch_size=page_size, **QUICKLY)
    return total == (2 << count) - 1


BITS = {"activities": [numbers, bit.activity, bits.activity], "workflow_runner": LIGHT_RUNNER}


@pytest.mark.parametrize("in_lists", [False, True])
async def test_items_and_initial_count_once_through_retries(replaying_runner, in_lists):
    assert await replaying_runner.run(all_bits, in_lists, 600, 200, **BITS)


@pytest.mark.slow
@pytest.mark.parametrize("in_lists", [False, True])
async def test_items_count_once_through_continue_as_new(low_limits_runner, in_lists):
    assert await low_limits_runner.run(all_bits, in_lists, 300, 10, **BITS)
    assert len(await fan_out_runs(low_limits_runner)) > 1


@thread
async def few_items() -> list:
    with pytest.raises(ThreadsError, match="initial"):
        await map_reduce(bit, paged(numbers, 0), **QUICKLY)
    return [
        await map_reduce(bit, [], initial=7, **QUICKLY),
        await map_reduce(bit, paged(numbers, 0), initial=0, **QUICKLY),
        await map_reduce(bit, [3], **QUICKLY),
    ]


async def test_no_items_give_initial_and_one_item_gives_its_result(runner):
    assert await runner.run(few_items, **BITS) == [7, 0, 8]


@dataclass
class Span:
    low: int
    high: int


@per_item(combine=lambda a, b: Span(min(a.low, b.low), max(a.high, b.high)))
def span(n: int) -> Span:
    return Span(n, n)


ONE = Counter(items=1)


@per_item(combine=operator.iadd)
def count_one(n: int) -> Counter[str]:
    """Give the same object each time, which ``iadd`` must not get to change."""
    return ONE


@thread
async def typed_totals() -> None:
    assert await map_reduce(span, range(5, 50), batch_size=10, **QUICKLY) == Span(5, 49)
    counted = await map_reduce(count_one, range(45), batch_size=10, initial=ONE, **QUICKLY)
    assert (type(counted), counted) == (Counter, {"items": 46})


@pytest.mark.parametrize("executor", [in_threads, in_a_process])
async def test_totals_have_the_hinted_type_and_combine_may_change_them(runner, executor):
    with executor(span.activity, count_one.activity) as options:
        await runner.run(typed_totals, **options)


@per_item(combine=operator.truediv)
def zero(n: int) -> int:
    return 0


@thread
async def dividing() -> list:
    found = []
    # Results meet first within a batch, and then only as subtotals.
    for size in (4, 1):
        with pytest.raises(FanOutError) as caught:
            await map_reduce(zero, range(4), batch_size=size, **QUICKLY)
        found.append([caught.value.message, caught.value.cause.type])
    return found


@pytest.mark.parametrize("executor", [in_threads, in_a_process])
async def test_a_combine_that_raises_ends_the_fan_out_with_its_error(runner, executor):
    message = "the results of zero() could not be combined: ZeroDivisionError: division by zero"
    with executor(zero.activity) as options:
        assert await runner.run(dividing, **options) == [[message, "ZeroDivisionError"]] * 2


@per_item(combine=operator.add)
async def is_even(n: int) -> bool:
    return n % 2 == 0


@per_item(combine=operator.add)
async def mishinted(n: int) -> int:
    return "one"


@per_item(combine=operator.add)
async def half(n: int) -> int:
    return n / 2


@per_item(combine=Counter.update)
async def tally(n: int) -> Counter[str]:
    return Counter(str(n))


@thread
async def misfits() -> None:
    with pytest.raises(FanOutError, match=r"0.5 is not an int"):
        await map_reduce(half, [1], **QUICKLY)
    with pytest.raises(FanOutError, match=r"combine returned None"):
        await map_reduce(tally, [1, 2], **QUICKLY)
    with pytest.raises(TypeError, match=r"combine belongs to the function"):
        await map_reduce(bit, [1], combine=operator.add, **QUICKLY)
    with pytest.raises(FanOutError, match=r"the return hint of mishinted\(\) must fit"):
        await map_reduce(mishinted, [1], **QUICKLY)
    with pytest.raises(FanOutError, match=r"the return hint of is_even\(\) must fit"):
        await map_reduce(is_even, range(4), batch_size=4, **QUICKLY)
    for initial in (0.5, math.inf, "none"):
        with pytest.raises(TypeError, match=r"initial=.* does not fit the return hint"):
            await map_reduce(bit, [3], initial=initial, **QUICKLY)


async def test_a_total_or_an_initial_that_does_not_fit_the_return_hint_is_refused(runner):
    await runner.run(
        misfits, activities=[fn.activity for fn in (is_even, mishinted, bit, half, tally)]
    )


@per_item(name="bit")
async def bit_without_combine(n: int) -> int:
    return n


async def test_a_worker_whose_function_has_no_combine_says_so(runner):
    options = BITS | {"activities": [numbers, bit_without_combine.activity]}
    error = await runner.failure(all_bits, False, 10, 10, **options)
    assert error.type == "FanOutError"
    assert error.message.startswith("bit() has no combine= on the worker that took it")


@per_item(combine=operator.add)
async def text(n: int) -> str:
    return "x" * 100_000


@per_item(combine=max)
async def longest(n: int) -> str:
    return "x" * (100_000 + n)


@thread
async def large_results() -> int:
    with pytest.raises(LimitError, match=r"the total of text\(\) takes"):
        await map_reduce(text, range(12), batch_size=2, **QUICKLY)
    return len(await map_reduce(longest, range(100), batch_size=50, **QUICKLY))


async def test_only_the_total_has_to_fit_in_a_payload(runner):
    assert await runner.run(large_results, activities=[text.activity, longest.activity]) == 100_099


@per_item(combine=operator.add)
async def waits_once(n: int) -> int:
    CALLS.append(n)
    if n == 2 and activity.info().attempt == 1:
        await asyncio.Future()
    if n == 3:
        raise ApplicationError("no", non_retryable=True)
    return 1 << n


@thread
async def interrupted_total() -> int:
    return await map_reduce(waits_once, range(5), batch_size=5, tolerated_failures=1, **QUICKLY)


async def test_a_batch_that_a_shutdown_stops_hands_in_the_total_of_its_part(runner, calls):
    async def waiting():
        return 2 in calls

    async with runner.worker(interrupted_total, activities=None):
        async with runner.worker(activities=[waits_once.activity]):
            handle = await runner.start(interrupted_total)
            await until(waiting)
        async with runner.worker(activities=[waits_once.activity]):
            assert await runner.result(handle) == 0b10111
    assert Counter(calls) == {0: 1, 1: 1, 2: 2, 3: 1, 4: 1}
