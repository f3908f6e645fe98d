"""Results over their allowance, which claim room in the fan-out's history: granted and refused."""

from temporalio import activity

from temporal_threads import LimitError, Limits, parallel_map, per_item, thread
from tests.histories.programs import MINUTE, step

LIMITS = Limits(history_bytes=30_000, payload_bytes=16_000)


@per_item
async def in_batch(size: int) -> str:
    return "x" * size


@activity.defn
async def alone(size: int) -> str:
    return "x" * size


@thread
async def granted() -> list[int]:
    texts = await parallel_map(in_batch, [0, 3_500, 0], batch_size=1, start_to_close_timeout=MINUTE)
    return [len(text) for text in texts]


@thread
async def refused() -> str:
    try:
        await parallel_map(alone, [5_000] * 5, start_to_close_timeout=MINUTE)
    except LimitError as error:
        return await step(f"refused-{error.limit}")
    return "fitted"


async def play(stage):
    assert await stage.run(granted, id="granted") == [0, 3_500, 0]
    assert await stage.run(refused, id="refused") == "refused-history_bytes"
    claimants = {
        history.workflow_id.partition("/")[0]
        for history in await stage.harness.histories()
        for event in history.events
        if event.workflow_execution_signaled_event_attributes.signal_name.endswith(".claim")
    }
    assert claimants == {"granted", "refused"}
