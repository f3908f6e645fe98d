"""The library's contenders in the lock benchmarks. ``Caller`` also runs on earlier commits."""

from temporalio import workflow

from temporal_threads import Mutex

with workflow.unsafe.imports_passed_through():
    from tests.benchmarks.grant_times import note_grant, note_release


@workflow.defn
class Caller:
    @workflow.run
    async def run(self, resource: str, rounds: int, options: dict | None = None) -> None:
        for _ in range(rounds):
            async with Mutex("bench").lock(resource, 600, **(options or {})):
                note_grant(resource)


@workflow.defn
class Holder:
    """Holds until it is told to leave."""

    def __init__(self):
        self.may_leave = False

    @workflow.run
    async def run(self, resource: str, shared: bool) -> None:
        async with Mutex("bench").lock(resource, 600, shared=shared):
            note_grant(resource)
            await workflow.wait_condition(lambda: self.may_leave)
            note_release(resource)

    @workflow.signal
    def leave(self) -> None:
        self.may_leave = True
