"""What channels and appends from child workflows add to a history, and where they stop."""

import pytest
from temporalio import workflow

from temporal_threads import (
    Channel,
    ChildWorkflow,
    LimitError,
    Limits,
    Variable,
    go,
    spawn,
    spawn_each,
    thread,
    wait_all,
)
from temporal_threads.testing import Harness
from tests.support import LIGHT_RUNNER, ProgramRunner, forever

pytestmark = pytest.mark.slow

PAGES = Variable("pages", list[str])
PAGE = "x" * 2048


@thread
async def writes(way: str, count: int, pages: Channel[str]) -> None:
    for _ in range(count):
        await (PAGES.append(PAGE) if way == "append" else pages.send(PAGE))
    pages.close()


@thread
async def collects(way: str, count: int) -> int:
    PAGES.declare([])
    pages = Channel[str](100 if way == "buffered" else 0)
    spawn(writes, way, count, pages, placement=ChildWorkflow())
    return len([page async for page in pages] + await PAGES.get())


@pytest.mark.parametrize(
    ("way", "count"),
    [
        ("append", 100),
        ("unbuffered", 100),
        ("buffered", 2000),
        pytest.param("append", 2000, marks=pytest.mark.full_size),
        pytest.param("unbuffered", 2000, marks=pytest.mark.full_size),
    ],
)
@pytest.mark.timeout(600)
async def test_the_owners_history_grows_with_the_bytes(runner, way, count, record_property):
    async with runner.running(collects, way, count) as handle:
        assert await runner.result(handle) == count
    size = (await handle.describe()).raw_info.history_size_bytes
    record_property("ratio", size / (count * len(PAGE)))
    assert count * len(PAGE) < size < 3 * count * len(PAGE)


@thread
async def floods(_: int, way: str, size: int, values: Channel[str]) -> int:
    """Give how many values crossed before the refusal."""

    async def until_refused():
        for count in range(10**6):
            try:
                await (values.receive() if way == "receives" else values.send("x" * size))
            except LimitError as error:
                assert "using a channel across workflows" in error.message
                return count
        raise AssertionError

    threads = 200 if way == "blocked sends" else 1
    return sum(await wait_all(*(spawn(until_refused) for _ in range(threads))))


@thread
async def is_flooded(way: str, size: int, capacity: int, children: int) -> list[int]:
    values, here = Channel[str](capacity), [0]

    async def partner():
        while True:
            await (values.send("x" * size) if way == "receives" else values.receive())
            here[0] += 1
            if way == "blocked sends":
                await workflow.sleep(0.001)

    go(partner)
    threads = spawn_each(floods, range(children), way, size, values, placement=ChildWorkflow())
    there = sum(await wait_all(*threads))
    await workflow.wait_condition(lambda: True)
    return [there, here[0] + (-len(values) if way == "receives" else len(values))]


@pytest.mark.parametrize(
    ("limit", "way", "size", "capacity", "children"),
    [
        ({"history_bytes": 1_000_000}, "sends", 100_000, 0, 15),
        ({"history_bytes": 1_000_000}, "sends", 1000, 1000, 3),
        ({"history_bytes": 1_000_000}, "receives", 100_000, 5, 15),
        ({"history_events": 400}, "sends", 1, 0, 2),
        ({"history_events": 400}, "blocked sends", 1, 0, 1),
        ({"signals": 30}, "sends", 1, 0, 2),
    ],
    ids=str,
)
async def test_the_caller_is_refused_before_the_owner_would_die(
    temporal_server, limit, way, size, capacity, children
):
    limits = Limits(**limit)
    async with Harness.connect(temporal_server.address, limits=limits) as temporal:
        runner, args = ProgramRunner(temporal), (way, size, capacity, children)
        async with runner.running(is_flooded, *args, workflow_runner=LIGHT_RUNNER) as handle:
            there, here = await runner.result(handle)
        info = (await handle.describe()).raw_info
    assert there == here > 0
    assert info.history_size_bytes < limits.history_bytes
    assert info.history_length < limits.history_events


@thread
async def reports_and_idles(values: Channel[str]) -> None:
    for _ in range(3):
        await values.send("x" * 4000)
    await forever()


@thread
async def has_idle_children(count: int) -> int:
    values = Channel[str](100)
    for _ in range(count):
        go(reports_and_idles, values, placement=ChildWorkflow())
        for _ in range(3):
            await values.receive()
    return count


async def test_idle_children_do_not_use_up_the_history(temporal_server):
    limits = Limits(history_bytes=1_200_000)
    async with Harness.connect(temporal_server.address, limits=limits) as temporal:
        runner = ProgramRunner(temporal)
        assert await runner.run(has_idle_children, 30, workflow_runner=LIGHT_RUNNER) == 30


@thread
async def meets_large_values(values: Channel[str]) -> None:
    for call in (values.send("x" * 20_000), values.receive()):
        with pytest.raises(LimitError, match="pass its key"):
            await call
    await values.send("y" * 10_000)


@thread
async def has_a_large_value() -> list[int]:
    values = Channel[str](2)
    values.send_nowait("x" * 20_000)
    await spawn(meets_large_values, values, placement=ChildWorkflow())
    return [len(values.receive_nowait()) for _ in range(2)]


async def test_a_value_past_the_payload_limit_is_refused_and_kept(temporal_server):
    limits = Limits(payload_bytes=20_000)
    async with Harness.connect(temporal_server.address, limits=limits) as temporal:
        assert await ProgramRunner(temporal).run(has_a_large_value) == [20_000, 10_000]
