"""The design of Temporal's sample "batch sliding window", written plainly and without the library.

A parent keeps a window of children running, and continues as new after each page. So it abandons
its children, and each signals it when done. ``python -m ... ADDRESS QUEUE`` is a worker for it.
"""

import asyncio
import sys

from temporalio import activity, workflow
from temporalio.client import Client

with workflow.unsafe.imports_passed_through():
    from tests.benchmarks.fanout_baselines import MINUTE, serve_until_stdin_closes

WINDOW = 100
PAGE = 500


@activity.defn
async def step(n: int) -> None: ...


@activity.defn
async def load_page(first: int, count: int) -> list[int]:
    return list(range(first, min(first + PAGE, count)))


async def take_steps(n, steps):
    for _ in range(steps):
        await workflow.execute_activity(step, n, start_to_close_timeout=MINUTE)


@workflow.defn
class Document:
    @workflow.run
    async def run(self, n: int, steps: int) -> None:
        await take_steps(n, steps)
        parent = workflow.get_external_workflow_handle(workflow.info().parent.workflow_id)
        await parent.signal("done", n)


@workflow.defn
class Bench:
    """Its way is "in_turn STEPS", to await each start as the sample does, or "together STEPS"."""

    @workflow.init
    def __init__(self, way: str, count: int, first: int = 0, running: tuple[int, ...] = ()) -> None:
        self.running = set(running)

    @workflow.signal
    def done(self, n: int) -> None:
        self.running.discard(n)

    @workflow.run
    async def run(
        self, way: str, count: int, first: int = 0, running: tuple[int, ...] = ()
    ) -> None:
        starting, steps = way.split()
        page = await workflow.execute_activity(
            load_page, args=[first, count], start_to_close_timeout=MINUTE
        )
        starts = []
        for n in page:
            await workflow.wait_condition(lambda: len(self.running) < WINDOW)
            self.running.add(n)
            starts.append(asyncio.create_task(self.start(n, int(steps))))
            if starting == "in_turn":
                await starts[-1]
        await asyncio.gather(*starts)
        if first + PAGE < count:
            workflow.continue_as_new(args=[way, count, first + PAGE, sorted(self.running)])
        await workflow.wait_condition(lambda: not self.running)

    async def start(self, n: int, steps: int) -> None:
        await workflow.start_child_workflow(
            Document.run,
            args=[n, steps],
            id=f"{workflow.info().workflow_id}-{n}",
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
        )


async def serve(address, task_queue):
    client = await Client.connect(address)
    await serve_until_stdin_closes(client, task_queue, [Bench, Document], [step, load_page])


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
