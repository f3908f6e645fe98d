"""An interrupt that pauses threads in both placements, and one whose handler fails."""

from temporalio.exceptions import ApplicationError

from temporal_threads import on_interrupt, spawn, thread, wait_all
from tests.histories.programs import PLACEMENTS, forever, step


@thread
async def worker(number: int) -> None:
    await step(f"gate-work-{number}")
    await step(f"resumed-{number}")


async def handle(text: str) -> None:
    if text == "fail":
        raise ApplicationError("planned")
    await step(f"gate-{text}")


@thread
async def main() -> None:
    on_interrupt("interrupt", handle)
    await wait_all(*(spawn(worker, n, placement=at) for n, at in enumerate(PLACEMENTS)))
    await step("workers-ended")
    await forever()


async def play(stage):
    handle = await stage.start(main)
    await stage.reached("gate-work-0", "gate-work-1")
    await handle.signal("interrupt", "handler")
    await stage.reached("gate-handler")
    for gate in ("gate-work-0", "gate-work-1", "gate-handler"):
        stage.open(gate)
    await stage.reached("workers-ended")
    await handle.signal("interrupt", "fail")
    assert "planned" in str(await stage.failure(handle))
