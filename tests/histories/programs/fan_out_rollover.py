"""A fan-out that is fed in parts and continues as new, and one that is cancelled."""

from temporal_threads import Limits, for_each, parallel_map, per_item, spawn, thread, wait_first
from temporal_threads.testing import events
from tests.histories.programs import MINUTE, step

LIMITS = Limits(history_events=300)


@per_item
async def double(number: int) -> int:
    return number * 2


async def endless() -> None:
    await for_each("gate-item", [1], start_to_close_timeout=MINUTE, heartbeat_timeout=MINUTE / 12)


@thread
async def main() -> int:
    doubled = await parallel_map(
        double, range(30), batch_size=2, concurrency=2, start_to_close_timeout=MINUTE
    )
    await wait_first(spawn(endless), spawn(step, "gate-cancel"))
    return sum(doubled)


async def play(stage):
    handle = await stage.start(main)
    await stage.reached("gate-item")
    stage.open("gate-cancel")
    assert await handle.result() == 870
    histories = await stage.harness.histories()
    assert any(events.start_of(history).continued_execution_run_id for history in histories)
