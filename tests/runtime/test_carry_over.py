"""A section reaches the run that continues as new, and no other."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import thread
from temporal_threads.proto.threads_pb2 import Caller
from temporal_threads.runtime.carry_over import MEMO_KEY, CarryOver, Section
from temporal_threads.runtime.run import current_run

NOTE = Section("note", Caller)


def inherited_note():
    found = current_run().part(CarryOver).inherited(NOTE)
    return found and found.name


@thread
async def carries_once(seen: list[str | None]) -> list[str | None]:
    seen.append(inherited_note())
    if len(seen) == 1:
        current_run().part(CarryOver).provide(NOTE, lambda: Caller(name="from the first"))
        workflow.continue_as_new(args=[seen], memo={"mine": "kept"})
    if len(seen) == 2:
        workflow.continue_as_new(seen)
    assert b"from the first" not in workflow.info().raw_memo[MEMO_KEY].data
    return [*seen, workflow.memo()["mine"]]


async def test_a_section_crosses_one_link_beside_the_users_memo(replaying_runner):
    assert await replaying_runner.run(carries_once, []) == [None, "from the first", None, "kept"]


@thread
async def fails_once(continued: bool) -> str | None:
    if not continued:
        current_run().part(CarryOver).provide(NOTE, lambda: Caller(name="from the first"))
        retry = RetryPolicy(initial_interval=timedelta(milliseconds=1))
        workflow.continue_as_new(True, retry_policy=retry)
    if workflow.info().attempt == 1:
        raise ApplicationError("on purpose", non_retryable=inherited_note() is None)
    return inherited_note()


async def test_a_retry_inherits_nothing(runner):
    assert await runner.run(fails_once, False) is None
