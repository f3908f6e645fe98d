"""Failures that are waited for, handled, and left to fail the parent."""

from temporalio.exceptions import ApplicationError

from temporal_threads import ThreadFailedError, go, spawn, thread
from tests.histories.programs import PLACEMENTS, forever, step


@thread
async def failing() -> str:
    await step("before-failing")
    raise ApplicationError("planned", type="Planned")


@thread
async def handler(error: BaseException) -> str:
    return await step("handles")


@thread
async def main() -> list[str]:
    seen = []
    for placement in PLACEMENTS:
        try:
            await spawn(failing, placement=placement)
        except ThreadFailedError as error:
            seen.append(await step(f"caught-{error.cause.type}"))
        seen.append(await spawn(failing, placement=placement, on_failure=handler))
    return seen


@thread
async def careless() -> None:
    spawn(failing)


@thread
async def interrupted() -> None:
    go(failing)
    await forever()


async def play(stage):
    assert await stage.run(main) == ["caught-Planned", "handles"] * 2
    for root in (careless, interrupted):
        error = await stage.failure(await stage.start(root, id=root.__name__))
        assert "planned" in str(error)
