"""A job: the workflow that takes a bot for each pair."""

from datetime import timedelta

from temporalio import exceptions, workflow
from temporalio.common import RetryPolicy

from temporal_threads import LockLostError, ResourcePool, spawn_each, wait_all

from .model import (
    COMMAND_FAILED,
    LOCK_NAMESPACE,
    REJOIN,
    TIME_PAIR,
    Job,
    Order,
    Pair,
    task_queue_of,
)

ATTEMPTS = 5


@workflow.defn
class Compare:
    @workflow.run
    async def run(self, job: Job) -> list[Pair]:
        pairs = spawn_each(measure, range(1, job.pairs + 1), job, limit=job.bots_at_once)
        return list(await wait_all(*pairs))


async def measure(number: int, job: Job) -> Pair:
    """A pair that is cut short is thrown away whole, and timed again under a new lease."""
    attempt = 1
    while True:
        try:
            return await measure_once(Order(job, number))
        except (exceptions.ActivityError, LockLostError) as error:
            if attempt == ATTEMPTS or getattr(error.cause, "type", None) == COMMAND_FAILED:
                raise
            workflow.logger.warning("Timing pair %d again: %s", number, error.cause or error)
            attempt += 1


async def measure_once(order: Order) -> Pair:
    job, patience = order.job, timedelta(seconds=order.job.patience)
    pool = ResourcePool(LOCK_NAMESPACE, job.pool)
    longest = 2 * timedelta(seconds=job.timeout) + patience
    # Even if the job is cancelled, the block keeps the bot until the activity has stopped.
    async with pool.acquire(longest + 2 * patience, labels=job.labels, grace=patience / 2) as lease:
        try:
            pair: Pair = await workflow.execute_activity(
                TIME_PAIR,
                order,
                result_type=Pair,
                task_queue=task_queue_of(lease.resource),
                schedule_to_start_timeout=patience,
                heartbeat_timeout=patience,
                start_to_close_timeout=longest,
                retry_policy=RetryPolicy(maximum_attempts=1),
                summary=f"pair {order.number} on {lease.resource}",
            )
        except exceptions.ActivityError as error:
            if isinstance(error.cause, exceptions.TimeoutError):
                await set_aside(pool, lease.resource)
            raise
    return pair


async def set_aside(pool: ResourcePool, bot: str) -> None:
    """Keep other jobs off a silent bot, until it answers again."""
    workflow.logger.warning("%s is silent, and leaves the pool until it is back", bot)
    await pool.remove(bot)
    await workflow.start_child_workflow(
        Rejoin.run,
        task_queue=task_queue_of(bot),
        execution_timeout=timedelta(days=7),
        parent_close_policy=workflow.ParentClosePolicy.ABANDON,
        cancellation_type=workflow.ChildWorkflowCancellationType.ABANDON,
    )


@workflow.defn
class Rejoin:
    """Waits on a bot's own task queue, so it runs when that bot is back."""

    @workflow.run
    async def run(self) -> None:
        await workflow.execute_activity(REJOIN, start_to_close_timeout=timedelta(minutes=1))
