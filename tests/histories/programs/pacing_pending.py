"""Activities, child workflows and signals that wait for a turn under ``Limits.pending``."""

import asyncio

from temporalio import workflow

from temporal_threads import ChildWorkflow, Limits, spawn, spawn_each, thread, wait_all
from tests.histories.programs import MINUTE, forever, step

LIMITS = Limits(pending=2)


@thread
async def mailbox() -> None:
    await forever()


@thread
async def child(number: int) -> int:
    return number


async def send(number: int) -> None:
    await workflow.get_external_workflow_handle("mailbox").signal(f"note-{number}")


@thread
async def main() -> list[int]:
    # Each sleep starts its timer ahead of the commands that wait, which shows replay that they did.
    handles = [workflow.start_activity(name, start_to_close_timeout=MINUTE) for name in "abcde"]
    await asyncio.sleep(0)
    handles.pop(2).cancel()
    await workflow.sleep(0.01)
    await asyncio.gather(*handles)

    children = spawn_each(child, range(4), placement=ChildWorkflow(id="child"))
    await workflow.wait_condition(lambda: True)
    await workflow.sleep(0.01)
    numbers = await wait_all(*children)

    senders = [spawn(send, number) for number in range(5)]
    await workflow.wait_condition(lambda: True)
    await workflow.sleep(0.01)
    await wait_all(*senders)
    await step("done")
    return numbers


async def play(stage):
    await stage.start(mailbox, id="mailbox")
    assert await stage.run(main) == [0, 1, 2, 3]
