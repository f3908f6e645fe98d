"""Items and loaders that several of these tests use."""

from datetime import timedelta

from temporalio import activity
from temporalio.common import RetryPolicy

from temporal_threads import Page, per_item
from tests.support import MINUTE

FAN_OUT = "temporal-threads.fan-out"
CALLS = []
QUICKLY = {
    "start_to_close_timeout": MINUTE,
    "retry_policy": RetryPolicy(timedelta(milliseconds=10), maximum_attempts=3),
}


@per_item
async def double(n: int) -> int:
    CALLS.append(n)
    return n * 2


@activity.defn
async def double_one(n: int) -> int:
    CALLS.append(n)
    return n * 2


@activity.defn
async def numbers(cursor: int | None, limit: int, count: int) -> Page[int, int]:
    first = cursor or 0
    end = min(first + limit, count)
    return Page(range(first, end), end if end < count else None)


COMMON = [double.activity, double_one, numbers]


async def fan_out_runs(runner):
    """The histories of the fan-outs' own workflows."""
    return [
        history
        for history in await runner.temporal.histories()
        if history.events[0].workflow_execution_started_event_attributes.workflow_type.name
        == FAN_OUT
    ]


async def scheduled(runner):
    """Every activity that the fan-outs have scheduled."""
    return [
        event.activity_task_scheduled_event_attributes
        for history in await fan_out_runs(runner)
        for event in history.events
        if event.HasField("activity_task_scheduled_event_attributes")
    ]
