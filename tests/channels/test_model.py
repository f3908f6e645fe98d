"""Random programs of channel operations do what a simple model says, live and on replay.

A program is a list of rounds. In each, the controller first acts without waiting, and then starts
a thread for each blocking operation, so cancels race hand-overs in both orders. Every operation is
a list of cases: ``(channel, None)`` receives, and ``(channel, value)`` sends.
"""

import itertools
import random
from collections import Counter
from dataclasses import dataclass

import pytest
from temporalio import workflow

from temporal_threads import (
    Channel,
    ChannelClosedError,
    WouldBlockError,
    select,
    select_nowait,
    spawn,
    spawn_each,
    wait_all,
)
from tests.support import LIGHT_RUNNER

PROGRAMS = 100
SHORT, TICK = 0.001, 0.05


@dataclass
class Step:
    kind: str
    target: int = 0
    cases: tuple = ()
    timeout: float | None = None


def generate(seed):
    """The capacities, and the rounds as (steps, whether the short timeouts then pass)."""
    rng = random.Random(seed)
    capacities = [rng.choice([0, 0, 1, 3]) for _ in range(rng.randint(1, 3))]
    values, ids, started = itertools.count(), itertools.count(), [0]

    def operation(kind, timeout=None):
        cases = [
            (rng.randrange(len(capacities)), rng.choice([None, next(values)]))
            for _ in range(rng.choice([1, 1, 2, 3]))
        ]
        return Step(kind, next(ids), tuple(cases), timeout)

    def cancel():
        return Step("cancel", rng.choice(started[-6:]))

    rounds = []
    for number in range(15):
        steps = []
        for kind in rng.choices(["nowait", "cancel", "close"], [20, 12, 1], k=rng.randint(0, 3)):
            if kind == "nowait":
                steps.append(operation(kind))
            else:
                steps.append(
                    cancel() if kind == "cancel" else Step(kind, rng.randrange(len(capacities)))
                )
        for _ in range(rng.randint(0, 3)):
            steps.append(operation("start", rng.choices([None, 0, SHORT], [12, 1, 1])[0]))
            started.append(steps[-1].target)
        rounds.append((steps, number % 6 == 5))
    return capacities, rounds


class Model:
    """Lists and scans, with no tasks."""

    def __init__(self, capacities):
        self.capacities = capacities
        self.buffers = [[] for _ in capacities]
        self.closed = set()
        self.waiting = []
        self.outcomes = {}

    def end(self, step, *outcome):
        self.outcomes[step.target] = list(outcome)
        self.waiting = [other for other in self.waiting if other is not step]

    def partners(self, channel, sends):
        for step in self.waiting:
            for index, (other, value) in enumerate(step.cases):
                if other == channel and (value is not None) == sends:
                    yield step, index, value

    def attempt(self, channel, value):
        buffer = self.buffers[channel]
        partner = next(self.partners(channel, sends=value is None), None)
        if value is None:
            if partner:
                self.end(partner[0], "sent", partner[1], partner[2])
                buffer.append(partner[2])
            if buffer:
                return "received", buffer.pop(0)
            return ("drained", None) if channel in self.closed else None
        if channel in self.closed:
            return "refused", None
        if partner:
            self.end(partner[0], "received", partner[1], value)
        elif len(buffer) < self.capacities[channel]:
            buffer.append(value)
        else:
            return None
        return "sent", value

    def perform(self, step):
        for index, case in enumerate(step.cases):
            if done := self.attempt(*case):
                outcome = ["refused"] if done[0] == "refused" else [done[0], index, done[1]]
                return self.end(step, *outcome)
        if step.kind == "nowait":
            self.end(step, "would block")
        elif step.timeout == 0:
            self.end(step, "timed out")
        else:
            self.waiting.append(step)

    def close(self, channel):
        self.closed.add(channel)
        for step in self.waiting:
            for index, (other, value) in enumerate(step.cases):
                if other == channel:
                    self.end(step, *(["drained", index, None] if value is None else ["refused"]))
                    break

    def give_up(self, outcome, applies):
        for step in filter(applies, self.waiting):
            self.end(step, outcome)

    def run(self, rounds):
        """For each round, the operations that ended in it and what is buffered after it."""
        trace = []
        for steps, tick in rounds:
            for step in steps:
                if step.kind == "close":
                    self.close(step.target)
                elif step.kind == "cancel":
                    self.give_up("cancelled", lambda s, target=step.target: s.target == target)
                else:
                    self.perform(step)
            if tick:
                self.give_up("timed out", lambda s: s.timeout == SHORT)
            ended, self.outcomes = self.outcomes, {}
            trace.append([sorted(map(list, ended.items())), [*map(len, self.buffers)]])
        return trace


async def execute(seed):
    capacities, rounds = generate(seed)
    channels = [Channel(capacity) for capacity in capacities]
    threads, ended, trace = {}, [], []

    async def call(step):
        """A single case goes through the channel's own methods."""
        wait = step.kind == "start"
        if len(step.cases) > 1:
            cases = [channels[c] if v is None else channels[c].sending(v) for c, v in step.cases]
            picked = await select(*cases, timeout=step.timeout) if wait else select_nowait(*cases)
            sent = step.cases[picked.index][1]
            if sent is not None:
                return ["sent", picked.index, sent]
            return ["drained" if picked.closed else "received", picked.index, picked.value]
        ch, value = channels[step.cases[0][0]], step.cases[0][1]
        if value is not None:
            await ch.send(value, timeout=step.timeout) if wait else ch.send_nowait(value)
            return ["sent", 0, value]
        try:
            value = await ch.receive(timeout=step.timeout) if wait else ch.receive_nowait()
        except ChannelClosedError:
            return ["drained", 0, None]
        return ["received", 0, value]

    async def perform(step):
        outcome = ["cancelled"]
        try:
            outcome = await call(step)
        except ChannelClosedError:
            outcome = ["refused"]
        except WouldBlockError:
            outcome = ["would block"]
        except TimeoutError:
            outcome = ["timed out"]
        finally:
            ended.append([step.target, outcome])

    for steps, tick in rounds:
        for step in steps:
            if step.kind == "close":
                channels[step.target].close()
            elif step.kind == "start":
                threads[step.target] = spawn(perform, step)
            elif step.kind == "nowait":
                await perform(step)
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
