"""Commands of each kind that wait for the next workflow task under ``Limits.task_bytes``."""

from temporalio import workflow

from temporal_threads import ChildWorkflow, Limits, spawn, thread, wait_all
from tests.histories.programs import MINUTE, forever

LIMITS = Limits(task_bytes=4_000)


@thread
async def mailbox() -> None:
    await forever()


@thread
async def child(text: str) -> None:
    pass


async def call(name: str, text: str) -> None:
    await workflow.execute_activity(name, text, start_to_close_timeout=MINUTE)


async def send(text: str) -> None:
    await workflow.get_external_workflow_handle("mailbox").signal("note", text)


@thread
async def main() -> None:
    # The last is larger than a task's share, and so goes alone.
    sizes = [100, 100, 100, 600, 0, 2_500]
    threads = [spawn(call, f"call-{n}", "x" * size) for n, size in enumerate(sizes)]
    for number in range(2):
        threads.append(spawn(child, "x" * 300, placement=ChildWorkflow(id=f"child-{number}")))
        threads.append(spawn(send, "x" * 100))
    await wait_all(*threads)


async def play(stage):
    await stage.start(mailbox, id="mailbox")
    await stage.run(main)
