"""Variables that cross continue-as-new, and appends from a child workflow."""

from temporalio import workflow

from temporal_threads import ChildWorkflow, Variable, spawn, thread
from tests.histories.programs import step

SEEN = Variable("seen", list[str], carry=True)
KEY = Variable("key", str, carry=True, secret=True)


@thread
async def visit(page: str) -> None:
    await SEEN.append(page)


@thread
async def main(number: int) -> list[str]:
    SEEN.declare([])
    KEY.declare(f"key-{number}")
    # A replay checks the types of activities, and so the carried values.
    await step("-".join([await KEY.get(), *await SEEN.get()]))
    if number == 3:
        return await SEEN.get()
    spawn(visit, f"page{number}", placement=ChildWorkflow())
    workflow.continue_as_new(number + 1)


async def play(stage):
    assert await stage.run(main, 1) == ["page1", "page2"]
