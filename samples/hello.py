from temporalio import workflow

from temporal_threads import Mutex, Variable, spawn_each, wait_all

TOTAL = Variable("total", int)


async def job(size: int) -> str:
    async with Mutex("perf").lock("bot-123", unlock_timeout=60):  # one holder, cluster-wide
        await workflow.sleep(0.1)  # your activities go here
    await TOTAL.add(size)  # the parent's variable
    return f"job {size} done"


@workflow.defn
class Hello:
    @workflow.run
    async def run(self) -> str:
        TOTAL.declare(0)
        results = await wait_all(*spawn_each(job, [1, 2, 3]))  # three threads
        return f"{', '.join(results)}; total {await TOTAL.get()}"
