"""The workflows of the rate limit's benchmark: a caller of ours, and a plain token bucket."""

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from temporal_threads import RateLimit

AMPLE = 1_000_000
"""A rate that no caller reaches, so that only the cost of a take is measured."""
SPACED = {"rate": 5, "burst": 1}


@workflow.defn
class Taker:
    @workflow.run
    async def run(self, name: str, rounds: int) -> None:
        for _ in range(rounds):
            await RateLimit("bench", name, rate=AMPLE).take()


@workflow.defn
class SpacedTaker:
    @workflow.run
    async def run(self, name: str) -> float:
        return (await RateLimit("bench", name, **SPACED).take()).granted_at.timestamp()


@workflow.defn(sandboxed=False)
class PlainBucket:
    """A token bucket with nothing added: no queue, recovery, receipts or continue-as-new."""

    def __init__(self):
        self.tokens, self.at = AMPLE, 0

    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: False)

    def _take(self):
        now = workflow.time()
        self.tokens, self.at = min(self.tokens + (now - self.at) * AMPLE, AMPLE) - 1, now

    @workflow.update
    def take(self) -> None:
        self._take()

    @workflow.signal
    async def ask(self, caller: str) -> None:
        self._take()
        await workflow.get_external_workflow_handle(caller).signal("granted")


@workflow.defn
class PlainTaker:
    def __init__(self):
        self.grants = 0

    @workflow.run
    async def run(self, name: str, rounds: int) -> None:
        for number in range(rounds):
            await workflow.get_external_workflow_handle(name).signal(
                "ask", workflow.info().workflow_id
            )
            await workflow.wait_condition(lambda number=number: self.grants > number)

    @workflow.signal
    def granted(self) -> None:
        self.grants += 1
