"""Random programs of channel operations, a simple model of them, and running one operation.

A program is a list of rounds. In each, the controller first acts without waiting, and then starts
a thread for each blocking operation, so cancels race hand-overs in both orders. Every operation is
a list of cases: ``(channel, None)`` receives, and ``(channel, value)`` sends.
"""

import itertools
import random
from dataclasses import dataclass

from temporal_threads import ChannelClosedError, WouldBlockError, select, select_nowait

SHORT = 0.001


@dataclass
class Step:
    kind: str
    target: int = 0
    cases: tuple[tuple[int, int | None], ...] = ()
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


async def call(channels, step):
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


async def perform(channels, step, ended):
    outcome = ["cancelled"]
    try:
        outcome = await call(channels, step)
    except ChannelClosedError:
        outcome = ["refused"]
    except WouldBlockError:
        outcome = ["would block"]
    except TimeoutError:
        outcome = ["timed out"]
    finally:
        ended.append([step.target, outcome])
