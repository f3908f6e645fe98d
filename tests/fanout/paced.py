"""Items for the tests of ``rate=``, and a workflow that fans any of them out."""

import asyncio
import threading
import time
from datetime import timedelta

from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import ChildWorkflow, RateLimit, for_each, per_batch, per_item, thread
from tests.fanout.support import CALLS, double, double_one
from tests.support import gate, own_name

HOURLY = {"rate": 1, "per": 3600, "burst": 100}
"""No token comes back during a test, so the limit's status shows how many were taken."""
AMPLE = {"rate": 1000, "burst": 1000}
RELEASE = threading.Event()


def _fail_first_attempt_of_thirds(n):
    CALLS.append(n)
    if n % 3 == 0 and activity.info().attempt == 1:
        raise ApplicationError("once")


@per_item
async def flaky(n: int) -> None:
    _fail_first_attempt_of_thirds(n)


@per_item
def flaky_sync(n: int) -> None:
    _fail_first_attempt_of_thirds(n)


@activity.defn
async def flaky_one(n: int) -> None:
    _fail_first_attempt_of_thirds(n)


@per_batch
async def rejects_five(rows: list[int]) -> None:
    CALLS.extend(rows)
    if 5 in rows:
        raise ApplicationError("five")


@per_item
async def slow_tenth(n: int) -> None:
    CALLS.append((n, time.monotonic()))
    await asyncio.sleep(1.1 if n == 10 else 0)


@per_item
def stamp(n: int) -> None:
    CALLS.append(time.monotonic())


@activity.defn
async def held(n: int) -> None:
    CALLS.append(n)
    while not RELEASE.is_set():
        await asyncio.sleep(0.02)


@activity.defn
async def hangs(n: int) -> None:
    CALLS.append(activity.info())
    await asyncio.Event().wait()


@per_item
def blocks(n: int) -> None:
    CALLS.append(activity.info())
    RELEASE.wait()


@activity.defn
async def always_fails(n: int) -> None:
    CALLS.append(activity.info().attempt)
    raise ApplicationError("always")


@activity.defn
async def completes_later(n: int) -> None:
    activity.raise_complete_async()


@thread
async def gated(n: int) -> None:
    await gate(f"item {n}")


@thread
async def odd_fails(n: int) -> None:
    if n % 2:
        raise ApplicationError("odd")


BATCHED = [double, flaky, flaky_sync, rejects_five, slow_tenth, stamp, blocks]
ORDINARY = [double_one, flaky_one, held, hangs, always_fails, completes_later]
ACTIVITIES = [*(each.activity for each in BATCHED), *ORDINARY]


@thread
async def paced(name: str, count: int, terms: dict, options: dict) -> list[str]:
    """Run ``count`` items of the function called ``name``, and describe the failures."""
    threads = {"gated": gated, "odd_fails": odd_fails}
    fn = threads.get(name) or globals()[name]
    needed = {"placement": ChildWorkflow()} if name in threads else {"start_to_close_timeout": 60}
    delay = timedelta(seconds=options.pop("delay", 0.01))
    report = await for_each(
        fn,
        range(count),
        rate=RateLimit(own_name(), "r", **terms),
        tolerated_failures=None,
        retry_policy=RetryPolicy(delay, maximum_attempts=options.pop("attempts", 2)),
        **needed | options,
    )
    assert report.succeeded + report.failed == count
    return [f"{each.index}: {type(each.error).__name__}: {each.error}" for each in report.failures]
