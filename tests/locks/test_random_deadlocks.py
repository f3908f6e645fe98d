"""Seeded random programs: every real deadlock is broken, and no other request is.

Each caller nests a few locks of any kind. The pure search is checked against what happens when the
tables are played to their end. The search on the server is checked against a plain restatement of
the locks' rules. ``DEADLOCK_SEEDS_FACTOR`` multiplies the number of seeds.
"""

import asyncio
import os
import random
from collections import Counter
from dataclasses import replace
from itertools import count, permutations

import pytest

from temporal_threads import ResourcePool
from temporal_threads.locks.protocol.waits import LeaseKey
from temporal_threads.locks.server import deadlocks as searching
from temporal_threads.locks.status.query import query_state
from temporal_threads.locks.table import deadlocks
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.deadlocks import DeadlockFinder, LockView, victim_of, waits_in
from temporal_threads.locks.table.policies import policy_for
from temporal_threads.locks.table.table import Table
from temporal_threads.proto.locks_pb2 import Group, Loan, Member, Release, Request, State, Ticket
from temporal_threads.runtime.tuning import Tuning
from tests.locks.deadlock_support import nests
from tests.support import LIGHT_RUNNER, until

pytestmark = pytest.mark.slow

SCALE = int(os.environ.get("DEADLOCK_SEEDS_FACTOR", "1"))
CONFIG = TableConfig.of(Tuning())
MEMBERS = {"phone": {"is": "phone"}, "host-1": {"is": "host"}, "host-2": {"is": "host"}}
PHONE, HOST = MEMBERS["phone"], MEMBERS["host-1"]
LOCKS = ["mutex:a", "mutex:b", "semaphore:r", "pool:r"]


def program(rng, *, direct=False):
    """Give the steps of one caller, as ``nests`` takes them. It never asks for its own mutex."""
    steps = [{"resource": name, "shared": rng.random() < 0.4} for name in "ab"]
    steps.append({"permits": 3, "count": rng.choice([1, 1, 2, 3])})
    steps.append({"kind": "pool", "labels": rng.choice([PHONE, HOST, {}])})
    steps.append(rng.choice([{"all": [PHONE, HOST]}, {"kind": "pool", "labels": HOST}]))
    chosen = rng.sample(steps, rng.choice([1, 2, 2, 3]))
    if direct and rng.random() < 0.3:
        chosen.insert(0, {"resource": rng.choice(list(MEMBERS))})
    return [{**step, "priority": rng.choice([3, 3, 3, 1, 5])} for step in chosen]


# The pure search.


class World:
    """Real tables, whose callers are named by their tickets' ``workflow_id``."""

    def __init__(self, states=None):
        pool = State(pool=True, next_token=1)
        for name, labels in MEMBERS.items():
            pool.members.append(Member(name=name, labels=labels, mutex_id=f"mutex:{name}"))
            pool.loans.append(Loan(member=name, mutex_id=f"mutex:{name}", id=name, ends_ms=2**60))
        states = states or {
            name: pool if name == "pool:r" else State(next_token=1) for name in LOCKS
        }
        self.tables = {name: Table(state, CONFIG, policy_for) for name, state in states.items()}
        self.now, self._ids = 1, map(str, count())

    def copy(self):
        return World({name: table.state() for name, table in self.tables.items()})

    def _apply(self, table, messages):
        self.now += 1
        for message in messages:
            table.apply(message, self.now)
        table.policy.end_batch(self._ids.__next__)

    def ask(self, caller, step):
        lock = "pool:r" if "all" in step or "kind" in step else "semaphore:r"
        lock = f"mutex:{step['resource']}" if "resource" in step else lock
        terms = {
            key: step[key] for key in ("shared", "permits", "count", "priority") if key in step
        }
        parts, group_id = step.get("all", [step.get("labels")]), next(self._ids)
        requests = [Request(id=next(self._ids), labels=labels, **terms) for labels in parts]
        for index, request in enumerate(requests if "all" in step else ()):
            request.group.CopyFrom(Group(id=group_id, index=index, size=len(parts)))
        self._apply(self.tables[lock], [Ticket(workflow_id=caller, request=r) for r in requests])

    def leave(self, callers):
        for table in self.tables.values():
            tickets = [*table.waiters.values(), *table.holders.values()]
            self._apply(
                table, [Release(id=t.request.id) for t in tickets if t.workflow_id in callers]
            )

    def callers(self, role):
        return {
            t.workflow_id for table in self.tables.values() for t in getattr(table, role).values()
        }

    def never_served(self):
        """Have every caller that does not wait finish, for as long as there is one."""
        future = self.copy()
        while running := future.callers("holders") - future.callers("waiters"):
            future.leave(running)
        return future.callers("waiters")

    def search(self):
        views, waits = {}, []
        for name, table in self.tables.items():
            state = table.state()
            keys = (
                LeaseKey(f"mutex:{t.member}" if t.member else name, t.token) for t in state.holders
            )
            views[name] = LockView(state, dict(zip(keys, state.holders, strict=True)))
        leases = {key: t.workflow_id for view in views.values() for key, t in view.holders.items()}
        for name, view in views.items():
            for wait in waits_in(name, view.state):
                own = frozenset(key for key, caller in leases.items() if caller == caller_of(wait))
                waits.append(replace(wait, blocks=own))
        return DeadlockFinder(views, CONFIG), waits


def caller_of(wait):
    return wait.tickets[0].workflow_id


def play(seed):
    """Run one random program to its end, and give the sizes of its cycles."""
    rng, world, sizes = random.Random(seed), World(), []
    programs = {f"caller-{number}": program(rng) for number in range(rng.randint(3, 7))}
    while programs:
        caller = rng.choice(sorted(programs.keys() - world.callers("waiters")))
        if programs[caller]:
            world.ask(caller, programs[caller].pop(0))
        else:
            world.leave([caller])
            del programs[caller]
        while True:
            (finder, waits), doomed = world.search(), world.never_served()
            cycles = finder.cycles(waits)
            assert cycles or not doomed, "a deadlock was missed"
            if not cycles:
                break
            callers, victim = set(map(caller_of, cycles[0])), victim_of(cycles[0])
            assert callers <= doomed, "a request that would be granted was chosen"
            assert victim.blocks, "a caller that holds nothing was chosen"
            alone = world.copy()
            alone.leave(programs.keys() - callers | {caller_of(victim)})
            assert not alone.never_served(), "the victim was not part of the cycle"
            for seen in (rng.sample(waits, len(waits)), cycles[0]):
                assert victim_of(finder.cycles(seen)[0]) is victim, "two searches disagree"
            sizes.append(len(callers))
            world.leave([caller_of(victim)])
            del programs[caller_of(victim)]
    return sizes


def test_the_search_agrees_with_what_the_tables_go_on_to_do():
    sizes = Counter(size for seed in range(300 * SCALE) for size in play(seed))
    assert min(sizes[1], sizes[2], sizes[3]) > 5, sizes


def _sees_only_holders(finder, lock_id, queue, held, loans, real=DeadlockFinder._left_waiting):
    return [wait for wait in queue if real(finder, lock_id, [wait], held, [])]


def _nobody_releases(view, held, real=deadlocks._permits_with):
    return real(view, view.holders)


PURE_BUGS = {
    "was missed": (DeadlockFinder, "_left_waiting", _sees_only_holders),
    "would be granted": (deadlocks, "_permits_with", _nobody_releases),
    "not part of the cycle": (DeadlockFinder, "_earliest_cycle", lambda _, stuck: list(stuck)),
    "disagree": (deadlocks.Wait, "arrival", property(lambda _: 0)),
}


@pytest.mark.parametrize("complaint", PURE_BUGS)
def test_a_planted_bug_in_the_pure_search_is_caught(monkeypatch, complaint):
    monkeypatch.setattr(*PURE_BUGS[complaint])
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(500):
            play(seed)


# The search on the server.


def deadlocked(states):
    """Give the callers that can never be served, by the rules of docs/guides/deadlocks.md."""
    stuck = {
        t.workflow_id for state in states.values() for t in state.waiters if not t.request.loan
    }
    while served := {c for name in states for c in _served(name, states, stuck)}:
        stuck -= served
    return stuck


def _served(name, states, stuck):
    def holders(lock):
        of_pool = [t for t in states["pool:r"].holders if lock == f"mutex:{t.member}"]
        return [t for t in (*states[lock].holders, *of_pool) if t.workflow_id in stuck]

    queue = [t for t in states[name].waiters if t.workflow_id in stuck]
    queue.sort(key=lambda t: (t.request.priority or 3, t.place))
    if name != "pool:r":
        for first in queue[:1]:
            asks, held = first.request, [t.request for t in holders(name)]
            used = sum(request.count or 1 for request in (asks, *held))
            if used <= (asks.permits or 1) or all(request.shared for request in (asks, *held)):
                yield first.workflow_id
        return
    free = [member for member in MEMBERS if not holders(f"mutex:{member}")]
    for caller in dict.fromkeys(t.workflow_id for t in queue):
        parts = [t.request for t in queue if t.workflow_id == caller]
        choices = permutations(free, len(parts))
        if any(all(map(_suits, choice, parts)) for choice in choices):
            yield caller
        elif parts[0].group.id:
            # Which members a group reserves is the pool's choice, so any that suits it may be.
            free = [member for member in free if not any(_suits(member, part) for part in parts)]


def _suits(member, request):
    return dict(request.labels).items() <= MEMBERS[member].items()


async def play_on_server(runner, monkeypatch, programs):
    """Run callers, which all ask for their first locks before any asks for a second."""
    complaints = []
    namespace, victims = runner.temporal.task_queue, set()
    real = searching._LockWatch._break

    async def read_states():
        names = [*LOCKS, *(f"mutex:{member}" for member in MEMBERS)]
        ids = (name.replace(":", f":{namespace}:") for name in names)
        states = await asyncio.gather(*(query_state(runner.client, each) for each in ids))
        return {name: state or State() for name, state in zip(names, states, strict=True)}

    async def checked(watch, survey, cycle):
        victim = caller_of(victim_of(cycle))
        if victim not in victims:
            if victims & set(map(caller_of, cycle)):
                complaints.append("a cycle had two victims")
            if victim not in deadlocked(await read_states()):
                complaints.append("a request that would be granted was chosen")
            victims.add(victim)
        await real(watch, survey, cycle)

    async def all_have_asked():
        states = (await read_states()).values()
        present = {t.workflow_id for state in states for t in (*state.holders, *state.waiters)}
        return all([h.id in present or (await h.describe()).close_time for h in handles])

    monkeypatch.setattr(searching._LockWatch, "_break", checked)
    for member, labels in MEMBERS.items():
        await ResourcePool(namespace, "r", client=runner.client).add(member, labels=labels)
    async with runner.worker(nests, workflow_runner=LIGHT_RUNNER):
        handles = [await runner.start(nests, str(n), steps) for n, steps in enumerate(programs)]
        await until(all_have_asked)
        runner.open(*(f"{n} {step}" for n in range(len(programs)) for step in (1, 2, 3)))
        results = await asyncio.gather(*map(runner.result, handles))
    assert {handle.id for handle, cycle in zip(handles, results, strict=True) if cycle} == victims
    assert not complaints


@pytest.mark.parametrize("seed", range(4 * SCALE))
@pytest.mark.tuning(deadlock_search_seconds=0.3)
async def test_random_programs_end_and_only_deadlocked_requests_fail(
    runner, lab, monkeypatch, seed
):
    rng = random.Random(seed)
    programs = [program(rng, direct=True) for _ in range(6)]
    await play_on_server(runner, monkeypatch, programs)


async def test_a_planted_bug_in_the_search_is_caught_on_the_server(runner, lab, monkeypatch):
    monkeypatch.setattr(*PURE_BUGS["would be granted"])
    steps = [{"permits": 3}, {"permits": 3, "count": 2}]
    async with lab.semaphore.acquire("r", 600, permits=3):
        with pytest.raises(AssertionError, match="would be granted"):
            await play_on_server(runner, monkeypatch, [steps])
