"""Fan-outs past their gate: suspects, a checkpoint, a repeated page, and a measured sequence."""

from datetime import timedelta

from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    LimitError,
    Limits,
    Page,
    ThreadsError,
    for_each,
    paged,
    parallel_map,
    per_item,
    thread,
)
from tests.histories.programs import MINUTE, step

LIMITS = Limits(history_bytes=100_000, payload_bytes=16_000)
TWICE = {
    "start_to_close_timeout": MINUTE,
    "retry_policy": RetryPolicy(timedelta(milliseconds=10), maximum_attempts=2),
}


@per_item
async def dying(number: int) -> None:
    if number == 0 or activity.info().attempt <= 2:
        raise ApplicationError("a process died", type="BrokenProcessPool")


@per_item
async def resuming(number: int) -> int:
    if details := activity.info().heartbeat_details:
        return details[0]
    activity.heartbeat(number + 10)
    raise ApplicationError("not yet")


@per_item
async def ignoring(text: str) -> None:
    pass


@activity.defn
async def stuck(cursor: str | None, limit: int) -> Page[str, str]:
    return Page(["same"], "same")


@thread
async def main() -> list:
    report = await for_each(dying, [0, 1], tolerated_failures=1, **TWICE)
    found = [report.failed, *await parallel_map(resuming, [1, 2], batch_size=2, **TWICE)]
    try:
        await for_each(ignoring, paged(stuck), **TWICE)
    except ThreadsError:
        found.append(await step("repeated"))
    try:
        await for_each(ignoring, [f"{n}".ljust(2_000) for n in range(50)], **TWICE)
    except LimitError:
        found.append(await step("refused"))
    return found


async def play(stage):
    assert await stage.run(main) == [1, 11, 12, "repeated", "refused"]
