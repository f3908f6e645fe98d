"""Random programs of channel operations do what the model says, live and on replay."""

import itertools
from collections import Counter

import pytest
from temporalio import workflow

from temporal_threads import (
    Channel,
    spawn,
    spawn_each,
    wait_all,
)
from tests.channels.model import Model, generate, perform
from tests.support import LIGHT_RUNNER

PROGRAMS = 100
TICK = 0.05


async def execute(seed):
    capacities, rounds = generate(seed)
    channels = [Channel(capacity) for capacity in capacities]
    threads, ended, trace = {}, [], []

    for steps, tick in rounds:
        for step in steps:
            if step.kind == "close":
                channels[step.target].close()
            elif step.kind == "start":
                threads[step.target] = spawn(perform, channels, step, ended)
            elif step.kind == "nowait":
                await perform(channels, step, ended)
            elif step.target in threads:
                threads[step.target].cancel()
        if tick:
            await workflow.sleep(TICK)
        await workflow.wait_condition(lambda: True)
        trace.append([ended.copy(), [*map(len, channels)]])
        ended.clear()
    for thread in threads.values():
        thread.cancel()
    return trace


@workflow.defn
class Programs:
    @workflow.run
    async def run(self, seeds: list[int]) -> list:
        self._traces = await wait_all(*spawn_each(execute, seeds))
        return self._traces

    @workflow.query
    def traces(self) -> list:
        return self._traces


@pytest.mark.parametrize("first_seed", [0, PROGRAMS])
async def test_random_programs_match_the_model_and_replay_the_same(runner, first_seed):
    seeds = list(range(first_seed, first_seed + PROGRAMS))
    async with runner.running(Programs, seeds, workflow_runner=LIGHT_RUNNER) as handle:
        traces = await runner.result(handle)
    async with runner.worker(Programs, workflow_runner=LIGHT_RUNNER, max_cached_workflows=0):
        assert await handle.query(Programs.traces) == traces

    kinds = Counter()
    for seed, trace in zip(seeds, traces, strict=True):
        capacities, rounds = generate(seed)
        model = Model(capacities)
        assert [[sorted(ended), sizes] for ended, sizes in trace] == model.run(rounds), seed
        outcomes = [outcome for ended, _ in trace for _, outcome in ended]
        sent, received = ([o[2] for o in outcomes if o[0] == k] for k in ("sent", "received"))
        assert sorted(sent) == sorted(itertools.chain(received, *model.buffers)), seed
        kinds.update(outcome[0] for outcome in outcomes)
    assert len(kinds) == 7 and min(kinds.values()) > 20, kinds
