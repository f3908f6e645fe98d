"""An attempt that the server has given up on may still be running when its successor ends."""

import asyncio
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import thread
from temporal_threads.locks import protocol
from temporal_threads.proto.locks_pb2 import Release
from tests.locks.support import Terms, signals
from tests.support import MINUTE


@activity.defn
async def works_the_second_time(first_time: str) -> None:
    if activity.info().attempt == 1:
        if first_time == "fails":
            raise ApplicationError("try again")
        await asyncio.Future()


@thread
async def retries(first_time: str, terms: Terms) -> None:
    async with terms.take():
        await workflow.execute_activity(
            works_the_second_time,
            first_time,
            start_to_close_timeout=MINUTE,
            heartbeat_timeout=timedelta(seconds=1) if first_time == "hangs" else None,
            retry_policy=RetryPolicy(timedelta(milliseconds=10)),
        )


async def test_the_lock_waits_out_the_grace_period_after_an_attempt_timed_out(runner, lock):
    await runner.run(retries, "hangs", lock.terms(), activities=[works_the_second_time])
    assert [bool(ticket.free_at_ms) for ticket in (await lock.state()).holders] == [True]


async def test_an_attempt_that_failed_has_stopped_and_delays_nobody(runner, mutex):
    await runner.run(retries, "fails", Terms(), activities=[works_the_second_time])
    [release] = await signals(mutex.handle, protocol.RELEASE_SIGNAL)
    assert not protocol.decode(release.input.payloads[0], Release).unquiet
