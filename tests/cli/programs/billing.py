"""A workflow whose threads need an operator."""

from contextlib import suppress
from dataclasses import dataclass

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    ChildWorkflow,
    ThreadFailedError,
    all_settled,
    rescue,
    signal_channel,
    spawn,
    thread,
)


@dataclass
class Receipt:
    cents: int


@thread
async def charge(month: int) -> Receipt:
    if month == 1:
        workflow.continue_as_new(2)
    raise ApplicationError(f"month {month} is \x1b[2Jdeclined")


async def report() -> None:
    await signal_channel("finish").receive()


@workflow.defn
class Billing:
    @workflow.run
    async def run(self) -> list[str]:
        threads = [
            spawn(charge, 1, placement=ChildWorkflow(), on_failure=rescue),
            spawn(charge, 3, on_failure=rescue),
            spawn(report, name="[bold]x\x1b[2J\nerror: forged"),
        ]
        await all_settled(*threads)
        with suppress(ThreadFailedError):
            await threads[1]
        return [repr(await threads[0]), *(each.status for each in threads)]
