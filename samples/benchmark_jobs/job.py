"""A job: the workflow that takes a bot for each pair."""

from contextlib import AbstractAsyncContextManager
from datetime import timedelta

from temporalio import exceptions, workflow
from temporalio.common import RetryPolicy

from temporal_threads import Lease, LockLostError, ResourcePool, spawn_each, wait_all

from .membership import drain_silent_bot
from .model import (
    COMMAND_FAILED,
    LOCK_NAMESPACE,
    REJOIN,
    TIME_PAIR,
    Job,
    Order,
    Pair,
    Terms,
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
            # Even if the job is cancelled, the block keeps the bot until the activity has stopped.
            async with acquire_bot(job) as lease:
                order = Order(job, number, clean_up=lease.previous_outcome != "released")
                return await time_pair(order, lease)
        except (exceptions.ActivityError, LockLostError) as error:
            if not should_retry(error, attempt):
                raise
            workflow.logger.warning("Timing pair %d again: %s", number, error.cause or error)
            attempt += 1


def should_retry(error: exceptions.FailureError, attempt: int) -> bool:
    """A lost bot or lease is worth another attempt, and a command that fails is not."""
    return attempt < ATTEMPTS and getattr(error.cause, "type", None) != COMMAND_FAILED


def acquire_bot(job: Terms, *, carry: bool = False) -> AbstractAsyncContextManager[Lease]:
    return ResourcePool(LOCK_NAMESPACE, job.pool).acquire(
        lease_time(job),
        labels=job.labels,
        priority=job.priority,
        grace=job.patience / 2,
        carry=carry,
    )


def pair_time(job: Terms) -> timedelta:
    """The longest that a bot may take for a pair, with a clean-up before it."""
    # Jobs that began before there were clean-ups must ask for the same leases when they replay.
    commands = 3 if workflow.patched("clean-up") else 2
    return commands * timedelta(seconds=job.timeout) + timedelta(seconds=job.patience)


def lease_time(job: Terms) -> timedelta:
    return pair_time(job) + 2 * timedelta(seconds=job.patience)


async def time_pair(order: Order, lease: Lease) -> Pair:
    patience = timedelta(seconds=order.job.patience)
    try:
        pair: Pair = await workflow.execute_activity(
            TIME_PAIR,
            order,
            result_type=Pair,
            task_queue=task_queue_of(lease.resource),
            schedule_to_start_timeout=patience,
            heartbeat_timeout=patience,
            start_to_close_timeout=pair_time(order.job),
            retry_policy=RetryPolicy(maximum_attempts=1),
            summary=f"pair {order.number} on {lease.resource}",
        )
    except exceptions.ActivityError as error:
        if isinstance(error.cause, exceptions.TimeoutError):
            await set_aside(order.job.pool, lease.resource)
        raise
    return pair


async def set_aside(pool: str, bot: str) -> None:
    """Keep other jobs off a silent bot, until it answers again."""
    workflow.logger.warning("%s is silent, and gets no work until it is back", bot)
    if workflow.patched("drain-silent-bots"):
        await workflow.execute_activity(
            drain_silent_bot, args=[pool, bot], start_to_close_timeout=timedelta(minutes=1)
        )
    else:
        await ResourcePool(LOCK_NAMESPACE, pool).remove(bot)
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
