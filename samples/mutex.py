"""Child workflows compete for one machine, and take turns.

temporal-threads run samples/mutex.py
temporal-threads run samples/mutex.py 8
"""

import asyncio
from datetime import timedelta

from temporalio import activity, workflow

from temporal_threads import ChildWorkflow, Mutex, spawn, thread, wait_all


@activity.defn
async def use_bot(job: str, bot: str, token: int) -> None:
    print(f"{job} starts on {bot} with token {token}")
    await asyncio.sleep(0.2)
    print(f"{job} is done with {bot}")


@thread
async def benchmark(job: str) -> None:
    async with Mutex("perf").lock("bot-123", unlock_timeout=timedelta(minutes=10)) as lease:
        await workflow.execute_activity(
            use_bot,
            args=[job, lease.resource, lease.token],
            start_to_close_timeout=timedelta(minutes=1),
        )


@workflow.defn
class Competition:
    @workflow.run
    async def run(self, jobs: int = 4) -> str:
        names = [f"job-{n}" for n in range(1, jobs + 1)]
        await wait_all(*(spawn(benchmark, name, placement=ChildWorkflow()) for name in names))
        return f"{jobs} jobs had bot-123 to themselves"
