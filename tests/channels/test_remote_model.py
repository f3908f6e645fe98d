"""Random programs keep a channel's promises across child workflows, while workers are killed."""

import asyncio
import sys
from collections import Counter
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path

import pytest

from tests.channels import remote_programs
from tests.channels.model import Model
from tests.channels.remote_programs import WORKFLOWS, follows_programs, one_at_a_time, races
from tests.support import LIGHT_RUNNER, until

pytestmark = pytest.mark.slow

KILLS = 3


@asynccontextmanager
async def worker_process(address, task_queue):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", remote_programs.__name__, address, task_queue),
        cwd=Path(__file__).parents[2],
    )
    try:
        yield
    finally:
        process.kill()
        await process.wait()


@pytest.fixture
def run_through_kills(temporal, temporal_server):
    """Runs a program on workers that are each killed once they have done some of it."""

    async def run(program, *args):
        handle = await temporal.start(
            program.workflow.run, *args, task_timeout=timedelta(seconds=3)
        )
        for _ in range(KILLS):
            goal = (await handle.describe()).history_length + 40

            async def has_advanced(goal=goal):
                described = await handle.describe()
                assert described.close_time is None, "the program is too short for its kills"
                return described.history_length > goal

            async with worker_process(temporal_server.address, temporal.task_queue):
                await temporal.unless_task_fails(until(has_advanced))
        async with temporal.worker(WORKFLOWS, workflow_runner=LIGHT_RUNNER):
            return await temporal.result(handle)

    return run


@pytest.mark.timeout(300)
async def test_random_programs_match_the_model(run_through_kills):
    seeds, most = list(range(6)), 40
    traces = await run_through_kills(follows_programs, seeds, most)
    kinds = Counter()
    for seed, trace in zip(seeds, traces, strict=True):
        capacities, rounds = one_at_a_time(seed, most)
        assert trace == Model(capacities).run(rounds), seed
        kinds.update(outcome[0] for ended, _ in trace for _, outcome in ended)
    assert len(kinds) == 6, kinds


@pytest.mark.timeout(300)
async def test_racing_threads_receive_each_value_once_and_in_order(run_through_kills):
    sent, by_receiver = await run_through_kills(races, 1, 25)
    assert len(sent) > 100
    assert sorted(value for received in by_receiver for value in received) == sorted(sent)
    for received in by_receiver:
        for source in {(channel, who) for channel, who, _ in received}:
            numbers = [number for channel, who, number in received if (channel, who) == source]
            assert numbers == sorted(numbers), source
