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
            return await workflow.execute_activity(
                "occupy",
                seconds,
                task_queue=lease.resource,
                start_to_close_timeout=timedelta(seconds=30),
            )
