"""A stream of threads whose later leaders deliver to the caller, and which is then cancelled."""

from temporal_threads import ChildWorkflow, Limits, parallel_stream, thread
from temporal_threads.testing import events
from tests.histories.programs import forever

LIMITS = Limits(history_events=400)
COUNT = 9


@thread
async def document(number: int) -> int:
    if number == 0:
        await forever()
    return number


@thread
async def main() -> int:
    options = {"placement": ChildWorkflow(), "concurrency": 2}
    async with parallel_stream(document, range(COUNT), **options) as results:
        return sum([(await anext(results)).value for _ in range(COUNT - 1)])


async def play(stage):
    assert await stage.run(main) == sum(range(COUNT))
    histories = await stage.harness.histories()
    fan_outs = [each for each in histories if "fan-out" in events.workflow_type(each)]
    assert len({each.workflow_id for each in fan_outs}) >= 2
