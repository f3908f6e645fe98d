"""A bisection: the workflow that keeps one bot while it searches, with a run for each step."""

from temporalio import exceptions, workflow

from temporal_threads import Lease, LockLostError, continue_as_new

from .job import acquire_bot, lease_time, should_retry, time_pair
from .model import Bisection, Order, Pair
from .search import Question, Search, Step


@workflow.defn
class Bisect:
    @workflow.run
    async def run(self, job: Bisection, search: Search) -> Search:
        try:
            # The first run waits for a bot. In each later run, this gives the same lease at once.
            async with acquire_bot(job, carry=True) as lease:
                # A carried lease still says how the one before it ended, so act on that only once.
                clean_up = lease.previous_outcome != "released" and lease.token != search.token
                search.token = lease.token
                search.note(await take_step(job, search.question(), lease, clean_up))
                if search.verdict is None:
                    await continue_as_new(lambda: [job, search])
        except (exceptions.ActivityError, LockLostError) as error:
            search.note_lost_bot()
            if not should_retry(error, search.lost_bots):
                raise
            workflow.logger.warning("Going on under a new lease: %s", error.cause or error)
            # Outside the block there is no lease to carry, so the next run joins the queue.
            await continue_as_new(lambda: [job, search])
        return search


async def take_step(job: Bisection, question: Question, lease: Lease, clean_up: bool) -> Step:
    """Time pairs until they answer the question."""
    comparison, pairs = job.comparison(question.a, question.b), list[Pair]()
    while (step := question.answer(pairs, job.max_pairs)) is None:
        await renew(lease, job)
        order = Order(comparison, len(pairs) + 1, clean_up and not pairs)
        pairs.append(await time_pair(order, lease))
    return step


async def renew(lease: Lease, job: Bisection) -> None:
    """See that the lease has time for one more pair. A new run does not move its deadline.

    With a deadline that is always near, a bisection whose worker has died soon frees its bot.
    """
    assert lease.deadline is not None
    if lease.deadline - workflow.now() < lease_time(job):
        await lease.extend(lease_time(job))
