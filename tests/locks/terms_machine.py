"""The machine of table_machine.py, with the terms and settings of protocol version 3.

Callers read, state priorities and counts, and defer their deadlines. An operator resizes, drains
and resets. The machine works out ranks, sizes and losses by itself. Groups are in group_machine.py.
"""

import json
import math
import sys
from collections import Counter
from random import Random

from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule

from temporal_threads.locks.protocol import LAB_VERSION, encode
from temporal_threads.proto.locks_pb2 import (
    Drain,
    Extend,
    HolderClosed,
    Member,
    Notice,
    Request,
    Resize,
)
from tests.locks.simulated_lock import CONFIG, EMPTY_HISTORY, RUN_ID, notices_in, signal_of
from tests.locks.table_machine import LABELS, Caller, LockMachine, kinds, paces, pick, rarely, some

HOUR = CONFIG.ageing_ms
NEW_FIELDS = ("shared", "priority", "count", "deadline_deferred", "group", "drain")

PRIORITIES = [0, 0, 0, 1, 2, 4, 4, 5]
TERMS = {
    "timeout_ms": [0, 0, 0, 200],
    "grace_ms": [30, 0],
    "only_if_free": [False] * 7 + [True],
    "priority": PRIORITIES,
    "deadline_deferred": [False, False, True],
    "shared": [False, True, True],
    "permits": [3] * 7 + [4],
    "count": [0, 0, 2, 3],
    "labels": LABELS[:3],
}
SIZES = [1, 2, 5, 0]

new_terms = st.fixed_dictionaries({name: st.sampled_from(each) for name, each in TERMS.items()})
seeds = st.integers(0, 2**32)
_ONLY_FOR = {"shared": "mutex", "permits": "semaphore", "count": "semaphore", "labels": "pool"}


def standing(request, asked_at, arrival, now):
    """Give a key that is lowest for the waiter that has to go first."""
    return max((request.priority or 3) - (now - asked_at) // HOUR, 1), arrival


def has_new_fields(message):
    text = encode(message).payload.data.decode()
    return any(f'"{name}":' in text for name in NEW_FIELDS)


def check_version(state):
    """An older host must stop at a state with anything new in it, and at no other."""
    is_new = has_new_fields(state) or "permits" in json.loads(encode(state).payload.data)
    assert is_new == (state.version == LAB_VERSION), "version: the state has another"


def count_of(caller):
    return caller.request.count or 1


class TermsMachine(LockMachine):
    """Each assertion begins with the promise that it checks."""

    @initialize(kind=kinds, seed=seeds)
    def start(self, kind, seed):
        self.size, self.drained = 0, {}
        self.size_at = {}
        """The semaphore's size when each token was issued."""
        self.in_table, self.outcomes = {}, []
        """Each lease that has yet to leave, and a record of grants and losses, in their order."""
        self.newcomer, self.is_resetting = None, False
        super().start(kind, [])
        self.be_busy(seed)

    @rule(seed=seeds)
    def be_busy(self, seed):
        """Take many ordinary steps. Hypothesis favours small values, which seldom make a queue."""
        random = Random(seed)

        def ask():
            self.ask({name: random.choice(each) for name, each in TERMS.items()}, "prompt")

        def end(how):
            if holding := [c for c in self.active() if c.grant]:
                how(self.active().index(random.choice(holding)))

        steps = {
            ask: 8,
            lambda: end(lambda index: self.release_or_withdraw(index, False, "prompt")): 4,
            lambda: end(lambda index: self.close(index, True)): 2,
            lambda: self.extend(0, 400, "prompt"): 1,
            lambda: self.wait(random.choice([30, HOUR // 2, HOUR]), False): 2,
            lambda: self.resize_or_drain(random.choice(SIZES), "a", "prompt"): 2,
            lambda: self.change_member(random.choice("ab"), LABELS[1], False, "prompt"): 1,
            lambda: self.terminate(False, False): 1,
        }
        for step in random.choices(list(steps), list(steps.values()), k=15):
            step()
            self.leases_exclude_each_other()

    @rule(terms=new_terms, pace=paces)
    def ask(self, terms, pace):
        name = f"caller {len(self.callers)}"
        terms = {k: v for k, v in terms.items() if _ONLY_FOR.get(k, self.kind) == self.kind}
        request = Request(id=name, run_id=RUN_ID, **terms)
        request.version = LAB_VERSION if has_new_fields(request) else 1
        self.callers[name] = Caller(name, request)
        self.post(signal_of(request, name), pace)

    @rule(index=some, more=st.sampled_from([10, 400]), pace=paces)
    def extend(self, index, more, pace):
        """A caller whose deadline was deferred keeps to the first that it asks for."""
        if caller := pick([c for c in self.active() if c.grant and c.request.id], index):
            deadline = caller.grant.deadline_ms + more
            if caller.request.deadline_deferred and not caller.grant.deadline_ms:
                deadline = caller.grant.deadline_ms = self.lock.now + more
            self.post(signal_of(Extend(id=caller.name, run_id=RUN_ID, deadline_ms=deadline)), pace)

    @rule(size=st.sampled_from(SIZES), name=st.sampled_from("ab"), pace=paces)
    def resize_or_drain(self, size, name, pace):
        if self.kind == "semaphore":
            self.post(signal_of(Request(version=LAB_VERSION, resize=Resize(permits=size))), pace)
        elif self.kind == "pool":
            change = {"drain": Drain(by="b", reason=str(size))} if size else {"restore": True}
            self.post(signal_of(Member(version=LAB_VERSION, name=name, **change)), pace)

    @rule(ms=st.sampled_from([HOUR, 2 * HOUR, HOUR // 2]), worker_is_down=rarely)
    def age(self, ms, worker_is_down):
        self.wait(ms, worker_is_down)

    @rule(hold_notices=st.booleans())
    def reset(self, hold_notices):
        self.hear_all()
        self.is_resetting = True
        self.terminate(loses_notices=False, hold_notices=hold_notices)

    @invariant()
    def leases_exclude_each_other(self):
        """Shrinking evicts nobody, so each lease is judged by the size when it was granted."""
        working = [c for c in self.callers.values() if c.may_be_working(self.lock.now)]
        for caller in working:
            token, member = caller.grant.token, caller.grant.member
            beside = [c for c in working if c.grant.member == member and c.grant.token <= token]
            size = self.size_at[token]
            fits = all(c.request.shared for c in beside) or sum(map(count_of, beside)) <= size
            assert fits, f"exclusion: {[c.name for c in beside]} are all at work"

    def teardown(self):
        if hasattr(self, "lock") and not sys.exception():
            self.settle()
            for name in "ab":
                self.resize_or_drain(0, name, "prompt")
        super().teardown()

    # What the machine knows of the lock.

    def stop_lock(self):
        asked = {caller.name: caller.asked_at for caller in self.waiting() if caller.asked_once}
        if self.is_resetting:
            self.lock.now += 1
            self.lock.reset()
        else:
            self.lock.terminate()
        table = self.lock.table
        for ticket in (*table.holders.values(), *table.waiters.values()):
            has_aged = ticket.asked_ms <= asked.get(ticket.workflow_id, math.inf)
            assert has_aged, "order: the successor forgot how long a caller has waited"
            self.callers[ticket.workflow_id].asked_at = ticket.asked_ms

    def note_successor(self):
        self.note_grants()
        if self.is_resetting:
            self.is_resetting = False
            self.lock.roll_over()
            self.note_grants()
            self.note_memo(self.lock.table.validity())

    def probe(self):
        super().probe()
        waiters = [ticket for ticket in self.lock.machine.watched if not ticket.token]
        for news in self.lock.news_of_closed(waiters):
            self.lock.receive(*signal_of(news))
        self.task()

    def read(self, signal):
        # What has fallen due is granted before a new request is looked at.
        is_new = getattr(signal, "workflow_id", "") not in {c.name for c in self.waiting()}
        self.newcomer = is_new and self.callers.get(getattr(signal, "workflow_id", ""))
        super().read(signal)
        self.newcomer = None

    def ends_wait(self, signal, caller):
        if isinstance(signal, Resize):
            return count_of(caller) > (signal.permits or caller.permits)
        if isinstance(signal, HolderClosed) and caller.closed:
            table = self.lock.table
            tickets = (*table.holders.values(), *table.waiters.values())
            return all(ticket.workflow_id != caller.name for ticket in tickets)
        return super().ends_wait(signal, caller)

    def note_signal(self, signal):
        if isinstance(signal, Resize):
            self.size = signal.permits
        elif not isinstance(signal, Member) or self.kind != "pool":
            super().note_signal(signal)
        elif signal.restore:
            if signal.name in self.drained:
                self.members[signal.name] = self.drained.pop(signal.name)
        elif signal.HasField("drain"):
            if signal.name in self.members:
                self.drained[signal.name] = self.members.pop(signal.name)
        elif signal.name in self.drained and not signal.remove:
            self.drained[signal.name] = dict(signal.labels)
        else:
            self.drained.pop(signal.name, None)
            super().note_signal(signal)

    def note_effects(self, effects):
        super().note_effects(effects)
        for notice in notices_in(effects):
            request = self.callers[notice.workflow_id].request
            if notice.kind == Notice.GRANTED:
                is_new = notice.version == LAB_VERSION
                assert is_new == has_new_fields(request), "version: a grant has another"
            elif notice.kind == Notice.EXTENDED and request.deadline_deferred:
                assert notice.deadline_ms, "deadline: a deferred one was not set"

    def note_grants(self, in_order=True):
        tokens = {ticket.token for ticket in self.lock.table.holders.values()}
        for token in sorted(self.in_table.keys() - tokens):
            caller, member = self.grants[token], self.in_table.pop(token)
            was_in_use = caller.grant and caller.grant.token == token
            if was_in_use and (caller.closed or not caller.done):
                self.outcomes.append(("loss", token, member))
        super().note_grants(in_order)

    def note_grant(self, caller, ticket):
        beside = [self.callers[t.workflow_id] for t in self.lock.table.holders.values()]
        self.size_at[ticket.token] = self.size or max(each.permits for each in beside)
        if caller.request.deadline_deferred:
            assert not ticket.deadline_ms, "deadline: it was not deferred"
        if ticket.outcome == Notice.RELEASED:
            is_true = not self.untold_losses()[ticket.member]
            assert is_true, f"outcome: {caller.name} was not told of a loss"
        elif not caller.request.shared:
            self.outcomes.append(("warning", ticket.token, ticket.member))
        self.in_table[ticket.token] = ticket.member

    def untold_losses(self):
        """Count them by member. A grant that its caller never had has told nobody."""
        untold = Counter()
        for what, token, member in self.outcomes:
            caller = self.grants[token]
            if what == "loss":
                untold[member] = 1 + (untold[member] if self.kind == "semaphore" else 0)
            elif caller.grant or token in self.in_table:
                untold[member] = max(untold[member] - count_of(caller), 0)
        return untold

    def standing_of(self, caller, at):
        return standing(caller.request, caller.asked_at, caller.rank, at)

    def goes_before(self, caller, other):
        now = self.lock.now
        is_ahead = self.standing_of(caller, now) < self.standing_of(other, now)
        return is_ahead and caller is not self.newcomer

    def first_at(self, at):
        return min(self.waiting(), key=lambda caller: self.standing_of(caller, at))

    def fits(self, caller):
        holding = [self.callers[t.workflow_id] for t in self.lock.table.holders.values()]
        together = [*holding, caller]
        size = self.size or min(each.permits for each in together)
        return all(c.request.shared for c in together) or sum(map(count_of, together)) <= size

    def could_be_granted(self, caller):
        if self.kind == "pool":
            return super().could_be_granted(caller)
        return caller is self.first_at(self.lock.now) and self.fits(caller)

    def check_nothing_is_wasted(self):
        state = self.lock.table.state()
        check_version(state)
        assert state.permits == self.size, "settings: the size has changed"
        drained = {m.name: dict(m.labels) for m in state.members if m.HasField("drain")}
        assert drained == self.drained, "settings: other members are drained"
        if self.to_callers and self.lock.machine._must_roll_over(EMPTY_HISTORY):
            # The lock does nothing more until those notices have arrived.
            return
        if self.size or self.drained:
            assert not self.lock.table.idle, "settings: the lock would end, and forget them"
            is_safe = self.lock.first_version == LAB_VERSION
            assert is_safe, "version: an older host could recover this run without its settings"
        super().check_nothing_is_wasted()
        if self.kind != "pool" and any(map(self.fits, self.waiting())):
            self.check_those_who_are_held_back()

    def check_those_who_are_held_back(self):
        lock = self.lock
        watched = {ticket.workflow_id for ticket in lock.machine.watched}
        assert self.first_at(lock.now).name in watched, "watch: a waiter could close unnoticed"
        for at in (c.asked_at + hours * HOUR for c in self.waiting() for hours in range(1, 5)):
            if at > lock.now and self.fits(self.first_at(at)):
                assert (lock.timer_at or math.inf) <= at, "ageing: no timer will grant a waiter"
