"""The job that bench_pool runs."""

from datetime import timedelta

from temporalio import workflow

from temporal_threads import ResourcePool


@workflow.defn
class Job:
    @workflow.run
    async def run(self, namespace: str, seconds: float) -> list[float]:
        """When its activity began and ended."""
        async with ResourcePool(namespace, "bots").acquire(60) as lease:
            return await occupy(lease.resource, seconds)


@workflow.defn
class AssignedJob:
    """The ceiling: no lock, and a bot whose worker runs one activity at a time."""

    @workflow.run
    async def run(self, bot: str, seconds: float) -> list[float]:
        return await occupy(bot, seconds)


async def occupy(bot, seconds):
    return await workflow.execute_activity(
        "occupy", seconds, task_queue=bot, start_to_close_timeout=timedelta(seconds=30)
    )
