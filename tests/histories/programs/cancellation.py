"""A cancelled thread, a scope's timeout and a cancelled workflow, each with clean-up."""

from temporalio.exceptions import CancelledError

from temporal_threads import ThreadFailedError, scope, spawn, thread
from tests.histories.programs import PLACEMENTS, forever, step


@thread
async def worker(name: str) -> None:
    try:
        await step(f"gate-{name}")
    finally:
        await step(f"{name}-cleans-up")


@thread
async def main() -> None:
    for number, placement in enumerate(PLACEMENTS):
        cancelled = spawn(worker, f"cancelled-{number}", placement=placement)
        await step(f"gate-cancel-{number}")
        cancelled.cancel()
        try:
            await cancelled
        except ThreadFailedError:
            await step("saw-cancel")
        try:
            async with scope(timeout=0.5):
                spawn(worker, "scoped", placement=placement)
        except TimeoutError:
            await step("saw-timeout")
    for number, placement in enumerate(PLACEMENTS):
        spawn(worker, f"last-{number}", placement=placement)
    try:
        await forever()
    finally:
        await step("main-cleans-up")


async def play(stage):
    handle = await stage.start(main)
    for number in range(2):
        await stage.reached(f"gate-cancelled-{number}")
        stage.open(f"gate-cancel-{number}")
    await stage.reached("gate-last-0", "gate-last-1", "saw-cancel", "saw-timeout")
    await handle.cancel()
    assert isinstance(await stage.failure(handle), CancelledError)
