"""The library's contender in the lock benchmark."""

from temporalio import workflow

from temporal_threads import Mutex

with workflow.unsafe.imports_passed_through():
    from tests.benchmarks.grant_times import note_grant


@workflow.defn
class Caller:
    @workflow.run
    async def run(self, resource: str, rounds: int) -> None:
        for _ in range(rounds):
            async with Mutex("bench").lock(resource, 600):
                note_grant(resource)
