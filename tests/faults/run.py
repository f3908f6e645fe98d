"""One fault run: keep the locks busy, let the nemesis loose, stop it, and see who finishes."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from random import Random

from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import CancelledError, TerminatedError, WorkflowAlreadyStartedError

from tests.faults import checker
from tests.faults.cluster import Cluster, persist
from tests.faults.entity import Entity, EntityState
from tests.faults.job import LOST, REPLACED, Job, Progress
from tests.faults.messages import Ledger, send_messages
from tests.faults.nemesis import FAULTS, Nemesis
from tests.faults.rates import RateRun
from tests.faults.ways import WAYS
from tests.faults.workload import LANES, MEMBERS, TARGETS, TASK_QUEUE, Round

STUCK_SECONDS = 120
"""With no lease granted for so long, the locks count as stuck."""


@dataclass(frozen=True)
class Plan:
    seed: int
    hand_offs: int = 10_000
    faults: int = 200
    seconds: int | None = None
    """If given, the faults go on for so long, and the two counts only set how dense they are."""
    workers: int = 3
    scripts: int = 2
    jobs: int = len(LANES)
    """How many workflows run at a time."""
    lanes: Sequence[tuple[str, str]] = tuple(LANES)
    """The lock that each of them keeps to."""
    rounds: int = 20
    entities: int = 2
    senders: int = 2
    """How many send to each entity."""
    takers: int = 2
    """How many workflows take tokens from the rate limit at a time."""
    only: tuple[str, ...] = tuple(FAULTS)
    ways: tuple[str, ...] = WAYS
    plant: str | None = None
    cluster: bool = False
    """Whether the server is a real cluster, and not the dev server."""


@dataclass
class Report:
    violations: list[str] = field(default_factory=list)
    hand_offs: Counter = field(default_factory=Counter)
    """By resource."""
    ways: Counter = field(default_factory=Counter)
    """How many leases had work of each way."""
    ways_hit: Counter = field(default_factory=Counter)
    """How many of those a fault was aimed at."""
    faults: Counter = field(default_factory=Counter)
    jobs: Counter = field(default_factory=Counter)
    hand_overs: Counter = field(default_factory=Counter)
    """What became of the leases that completed jobs carried over continue-as-new."""
    messages: Counter = field(default_factory=Counter)
    """Those that entities acknowledged by their route, and the others by their outcome."""
    endings: Counter = field(default_factory=Counter)
    """How the entities' runs continued as new."""
    rate_limit: Counter = field(default_factory=Counter)
    """Its grants, and the faults that were aimed at it."""
    acknowledged: int = 0
    refused: int = 0
    excused: int = 0


async def run(plan, directory, log=print, stop=None):
    """The seed fixes the faults' order and the callers' rounds; the scheduler does the rest.

    Setting the event ``stop`` ends the faults early. The run still winds down, and is checked.
    """
    async with Cluster.running(plan, directory) as cluster:
        return await _Run(plan, cluster, log, stop or asyncio.Event()).report()


async def _result_after_resets(job):
    """A reset terminates the run whose result is awaited, and starts another."""
    while True:
        try:
            return await persist(job.result)
        except WorkflowFailureError as failure:
            latest = await persist(job.describe)
            is_terminated = latest.status == WorkflowExecutionStatus.TERMINATED
            if is_terminated or not isinstance(failure.cause, TerminatedError):
                raise


class _Run:
    def __init__(self, plan, cluster, log, stop):
        self._plan, self._cluster, self._store = plan, cluster, cluster.store
        self._nemesis = Nemesis(
            cluster, plan.ways, lambda text: log(f"{len(self._store.leases):6} {text}")
        )
        self._stop = stop
        self._calm = False
        self._unfinished = set()
        self._ledgers = [Ledger(f"entity-{number}") for number in range(plan.entities)]
        self._rate = RateRun(cluster, plan)
        self._report = Report(faults=self._nemesis.done, rate_limit=self._rate.counts)

    async def report(self):
        tasks = [asyncio.create_task(self._play()), asyncio.create_task(self._watch())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        store, report = self._store, self._report
        report.violations = self._violations()
        leases = {(s.resource, s.token): s for s in store.sections}.values()
        report.hand_offs.update(s.resource for s in leases)
        report.ways.update(way for s in leases for way in s.ways)
        hit = {(s.resource, s.token): s for s in store.sections if s.detained}.values()
        report.ways_hit.update(way for s in hit for way in s.ways)
        report.acknowledged = sum(len(r.acknowledged) for r in store.registers.values())
        report.refused = sum(register.refused for register in store.registers.values())
        late = {s.id: s for s, _ in checker.overlaps(store)}.values()
        report.excused = sum(checker.is_excused(section, store) for section in late)
        return report

    def _violations(self):
        found = self._report.violations + checker.violations(self._store) + self._cluster.bugs()
        found += self._rate.violations()
        return found + [each for ledger in self._ledgers for each in ledger.violations]

    async def _watch(self):
        """Returns at the first violation, which leaves the evidence near the end of the logs."""
        leases, moved = 0, time.monotonic()
        while not self._violations():
            await asyncio.sleep(1 + leases / 1000)
            if len(self._store.leases) > leases:
                leases, moved = len(self._store.leases), time.monotonic()
            elif time.monotonic() > moved + STUCK_SECONDS:
                self._report.violations.append(f"stuck: {sorted(self._unfinished)} never finished")

    async def _play(self):
        async with asyncio.TaskGroup() as callers:
            for lane in range(self._plan.jobs):
                callers.create_task(self._run_jobs(lane))
            for ledger in self._ledgers:
                callers.create_task(self._run_entity(ledger))
            callers.create_task(self._rate.play(self._start, lambda: self._calm, self._unfinished))
            await self._inflict_faults()
            self._calm = True
            for node in self._cluster.scripts:
                callers.create_task(self._finish(node))
        # A ghost would go unnoticed on a lock that no survivor happened to ask for.
        rounds = [Round(*target) for target in TARGETS] + [Round("mutex", m) for m in MEMBERS]
        await self._run_job("last", rounds)
        await asyncio.gather(*map(self._finish, self._cluster.workers))

    async def _inflict_faults(self):
        """They are spread over the hand-offs, in bursts and lulls, each kind in its turn."""
        plan, random, deck = self._plan, Random(self._plan.seed), []
        leases, under_way, began = self._store.leases, set(), time.monotonic()

        def wants_more():
            if self._stop.is_set():
                return False
            if plan.seconds:
                return time.monotonic() < began + plan.seconds
            begun = self._nemesis.done.total() + len(under_way)
            return begun < plan.faults or len(leases) < plan.hand_offs

        due = 1
        async with asyncio.TaskGroup() as faults:
            while wants_more() or under_way:
                if wants_more() and len(leases) >= due:
                    deck = deck or random.sample(plan.only, len(plan.only))
                    fault = self._nemesis.inflict(deck.pop(), random.random())
                    under_way.add(faults.create_task(fault))
                    # A little denser than asked for, as some faults find no victim.
                    due += random.expovariate(1.2 * plan.faults / plan.hand_offs)
                await asyncio.sleep(0.05)
                under_way -= {fault for fault in under_way if fault.done()}

    async def _run_jobs(self, lane):
        random = Random(f"{self._plan.seed}/{lane}")
        target = self._plan.lanes[lane % len(self._plan.lanes)]
        for number in count():
            if self._calm:
                return
            rounds = [Round.draw(random, target, self._plan.ways) for _ in range(self._plan.rounds)]
            await self._run_job(f"job-{lane}-{number}", rounds)

    async def _start(self, name, run_method, argument):
        self._unfinished.add(name)
        with suppress(WorkflowAlreadyStartedError):
            await persist(
                lambda: self._cluster.client.start_workflow(
                    run_method,
                    argument,
                    id=name,
                    task_queue=TASK_QUEUE,
                    id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                )
            )
        return self._cluster.client.get_workflow_handle_for(run_method, name)

    async def _run_job(self, name, rounds):
        job = await self._start(name, Job.run, Progress(rounds))
        try:
            progress = await _result_after_resets(job)
            self._store.undisturbed.update(progress.sections)
            self._check_hand_overs(name, progress.hand_overs)
            self._report.jobs["completed"] += 1
        except WorkflowFailureError as failure:
            how = {TerminatedError: "terminate", CancelledError: "cancel"}.get(type(failure.cause))
            if how in self._nemesis.victims.get(name, ()):
                self._report.jobs["ended by the nemesis"] += 1
            else:
                self._report.violations.append(f"{name} failed: {failure.cause!r}")
        self._unfinished.remove(name)

    def _check_hand_overs(self, name, outcomes):
        self._report.hand_overs.update(outcomes)
        if REPLACED in outcomes:
            self._report.violations.append(f"{name} did not get the lease that it carried")
        if LOST in outcomes and "reset" not in self._nemesis.victims.get(name, ()):
            self._report.violations.append(f"{name} lost a carried lease for no reason")

    async def _run_entity(self, ledger):
        once = self._cluster.client_without_retries
        entity = await self._start(ledger.name, Entity.run, EntityState())
        async with asyncio.TaskGroup() as senders:
            for sender in range(self._plan.senders):
                random = Random(f"{self._plan.seed}/{ledger.name}/{sender}")
                outcomes = self._report.messages
                senders.create_task(
                    send_messages(once, ledger, sender, random, outcomes, lambda: self._calm)
                )
        # If the answer to this is lost, every repeat finds the workflow closed.
        closing = asyncio.create_task(persist(lambda: entity.signal(Entity.close)))
        try:
            state = await persist(entity.result)
            ledger.check(state.counted, final=True)
            self._report.endings.update(state.endings)
            self._report.messages["repeated by the server"] += state.repeated_updates
        except WorkflowFailureError as failure:
            self._report.violations.append(f"{ledger.name} failed: {failure.cause!r}")
        finally:
            closing.cancel()
        self._unfinished.remove(ledger.name)

    async def _finish(self, node):
        self._unfinished.add(node.name)
        if await node.finish():
            self._cluster.crashed(node)
        self._unfinished.remove(node.name)
