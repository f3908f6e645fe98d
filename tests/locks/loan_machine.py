"""A Hypothesis state machine: two pools that share two members, whose mutexes have callers too.

Between the locks, messages are delayed, reordered and repeated, and any lock may roll over or be
terminated. Callers are prompt and well behaved here; table_machine.py has them otherwise.
"""

import sys
from dataclasses import dataclass

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from temporal_threads.locks.table.effects import RecallLoan
from temporal_threads.proto.locks_pb2 import Notice, Release, Report, Request, Revoke
from tests.locks.simulated_lock import (
    CONFIG,
    RUN_ID,
    SimulatedLock,
    member,
    mutex_messages_in,
    notices_in,
    signal_of,
)
from tests.locks.table_machine import pick, rarely, some

MEMBERS = {"a": {"os": "linux"}, "b": {"os": "mac"}}
AGES = 3 * 10**12
"""A grace period or a report lasts for so long, and no schedule does."""
POOLS = ["pool:n:p", "pool:n:q"]
MUTEXES = ["mutex:n:a", "mutex:n:b"]

any_lock = st.sampled_from([*POOLS, *MUTEXES])
hops = st.sampled_from([0, 1, 2, 3, 50])


@dataclass(eq=False)
class Caller:
    """One request to one of the four locks."""

    lock_id: str
    request: Request
    resource: str = ""
    """The member that it holds, once it is granted."""
    done: bool = False
    is_reported: bool = False
    """It has released, and only the report of its work keeps the member."""


class LoanMachine(RuleBasedStateMachine):
    """Plays the callers and the network. Each assertion begins with the promise that it checks."""

    members = MEMBERS

    @initialize()
    def start(self):
        self.mutexes = {f"mutex:n:{name}": name for name in self.members}
        lock_ids = [*POOLS, *self.mutexes]
        self.locks = {i: SimulatedLock(pool=i in POOLS, lock_id=i) for i in lock_ids}
        self.callers = {}
        self.in_flight, self.delivered = [], []
        self.last_token = dict.fromkeys(self.members, 0)
        self.add_members()

    @rule(
        lock_id=any_lock,
        only_if_free=rarely,
        wants=st.sampled_from([{}, *MEMBERS.values()]),
        hops=hops,
    )
    def ask(self, lock_id, only_if_free, wants, hops):
        name = f"caller {len(self.callers)}"
        request = Request(id=name, run_id=RUN_ID, only_if_free=only_if_free, grace_ms=AGES)
        request.labels.update(wants if lock_id in POOLS else {})
        self.callers[name] = Caller(lock_id, request)
        self.tell(lock_id, request, name)
        self.carry(hops)

    @rule(index=some, hops=hops)
    def release_or_withdraw(self, index, hops):
        if caller := pick(self.active(), index):
            self.let_go(caller)
        self.carry(hops)

    @rule(index=some, hops=hops)
    def release_with_work_running(self, index, hops):
        if caller := pick([c for c in self.active() if c.resource], index):
            caller.is_reported = True
            self.report(caller, lasts_ms=AGES)
            self.tell(caller.lock_id, Release(id=caller.request.id, run_id=RUN_ID))
        self.carry(hops)

    @rule(lock_id=any_lock, hops=hops)
    def revoke(self, lock_id, hops):
        self.tell(lock_id, Revoke())
        self.carry(hops)

    @rule(pool=st.sampled_from(POOLS), name=st.sampled_from("ab"), remove=st.booleans(), hops=hops)
    def change_member(self, pool, name, remove, hops):
        self.tell(pool, member(name, labels=self.members[name], remove=remove))
        self.carry(hops)

    @rule(index=some, then_terminated=rarely)
    def overtake(self, index, then_terminated):
        if self.in_flight:
            lock_id, signal, _ = self.in_flight.pop(-1 - index % len(self.in_flight))
            self.arrive(lock_id, signal)
            if then_terminated:
                self.terminate(lock_id, loses_signals=False)
            self.task(lock_id)

    @rule(index=st.integers(0, 30), hops=hops)
    def repeat(self, index, hops):
        if self.delivered:
            lock_id, signal = pick(self.delivered[::-1], index)
            self.arrive(lock_id, signal)
            self.task(lock_id)
        self.carry(hops)

    @rule(index=some, arrives=st.booleans())
    def grant_is_reported_undeliverable(self, index, arrives):
        """This happens if a pool is terminated just before a grant reaches it, or just after."""
        grants = [m for m in self.in_flight if m[1][0].startswith("acquire")]
        if sent := pick(grants, index):
            pool_id, _, mutex_id = sent
            self.in_flight.remove(sent)
            if arrives:
                self.arrive(*sent[:2])
                self.task(pool_id)
            mutex = self.locks[mutex_id]
            for ticket in list(mutex.table.holders.values()):
                if ticket.request.loan:
                    mutex.table.grant_undeliverable(ticket.token, mutex.now)
            self.terminate(pool_id, loses_signals=False)
            self.task(mutex_id)

    @rule(ms=st.sampled_from([1, 3_500, CONFIG.loan_term_ms]), hops=hops)
    def wait(self, ms, hops):
        self.pass_time(ms)
        self.carry(hops)

    @rule(lock_id=any_lock)
    def roll_over(self, lock_id):
        lock = self.locks[lock_id]
        before = lock.table.state()
        lock.roll_over()
        assert lock.table.state() == before, "rollover changed the table"
        self.task(lock_id)

    @rule(lock_id=any_lock, loses_signals=st.booleans())
    def terminate(self, lock_id, loses_signals):
        if loses_signals:
            self.in_flight = [sent for sent in self.in_flight if sent[2] != lock_id]
        self.locks[lock_id].terminate()
        self.pass_time(1)

    def teardown(self):
        """Once the faults stop, every caller is answered, and every mutex can be had and ends."""
        if sys.exception() or not hasattr(self, "locks"):
            return
        self.add_members()
        self.drain()
        for mutex_id in self.mutexes:
            self.ask(mutex_id, True, {}, 0)
            tried = self.active()
            self.drain()
            assert all(caller.resource for caller in tried), "progress: a free mutex was refused"
        self.ask(POOLS[0], True, {}, 0)
        tried = self.active()
        self.drain()
        assert all(caller.resource for caller in tried), "progress: a free member was refused"
        self.pass_time(CONFIG.loan_term_ms)
        self.carry(1_000)
        busy = [i for i in self.mutexes if not self.locks[i].table.idle]
        assert not busy, f"progress: {busy} would never end"

    def drain(self):
        for _ in range(2 * len(self.callers) + 2):
            self.carry(1_000)
            assert not self.in_flight, "progress: the locks never fall silent"
            if not self.active():
                return
            if holding := [caller for caller in self.active() if caller.resource]:
                self.let_go(holding[0])
                continue
            self.pass_time(55_000)
            for caller in self.active():
                self.tell(caller.lock_id, caller.request, caller.request.id)
        raise AssertionError(f"progress: {[c.request.id for c in self.active()]} had no answer")

    def add_members(self):
        for pool in POOLS:
            for name, labels in self.members.items():
                self.tell(pool, member(name, labels=labels))

    def active(self):
        return [caller for caller in self.callers.values() if not caller.done]

    def let_go(self, caller):
        caller.done = True
        if caller.is_reported:
            self.report(caller, stopped=True)
        self.tell(
            caller.lock_id, Release(id=caller.request.id, run_id=RUN_ID, outcome=Notice.RELEASED)
        )

    def report(self, caller, **fields):
        report = Report(id=caller.request.id, run_id=RUN_ID, reporter="worker", **fields)
        self.tell(caller.lock_id, report)

    def pass_time(self, ms):
        now = max(lock.now for lock in self.locks.values()) + ms
        for lock in self.locks.values():
            lock.now = now
        for lock_id in self.locks:
            self.task(lock_id)

    def tell(self, lock_id, message, sender=""):
        self.locks[lock_id].receive(*signal_of(message, sender))
        self.task(lock_id)

    def carry(self, hops):
        for _ in range(hops):
            if not self.in_flight:
                return
            lock_id, signal, _ = self.in_flight.pop(0)
            self.arrive(lock_id, signal)
            self.task(lock_id)

    def arrive(self, lock_id, signal):
        self.delivered.append((lock_id, signal))
        self.locks[lock_id].receive(*signal)

    def task(self, lock_id):
        """Have the lock read its signals and take a step, and send what it sends."""
        lock = self.locks[lock_id]
        while lock.inbox:
            lock.read()
        effects = lock.step()
        for mutex_id, message, _ in mutex_messages_in(effects):
            self.in_flight.append((mutex_id, signal_of(message, lock_id), lock_id))
        for effect in effects:
            if isinstance(effect, RecallLoan):
                self.in_flight.append((effect.pool_id, signal_of(effect.recall), lock_id))
        notices = notices_in(effects)
        lock.acknowledge(notices)
        for notice in notices:
            if notice.workflow_id in POOLS:
                self.in_flight.append((notice.workflow_id, signal_of(notice), lock_id))
            else:
                self.hear(self.callers[notice.id], notice)
        if lock.continue_if_asked(effects):
            self.task(lock_id)

    def hear(self, caller, notice):
        if caller.done:
            return
        if notice.kind != Notice.GRANTED:
            assert notice.kind == Notice.REVOKED or caller.request.only_if_free
            self.let_go(caller)
        elif not caller.resource:
            resource = notice.member or self.mutexes[caller.lock_id]
            holding = [c.request for c in self.active() if c.resource == resource]
            rivals = [each.id for each in holding if not (each.shared and caller.request.shared)]
            assert not rivals, f"exclusion: {notice.id} got {resource} from under {rivals}"
            assert notice.token > self.last_token[resource], "tokens: one did not rise"
            caller.resource, self.last_token[resource] = resource, notice.token
