"""A Hypothesis state machine: one lock, its callers, and a network that repeats and reorders.

Exclusion and progress are judged from the callers' side, by what they have sent and been told.
Order is judged from the table, since a grant can be made and ended before anyone hears of it.
Here a pool gets its members' mutexes for the asking; loan_machine.py has them contended.
"""

import math
import sys
from dataclasses import dataclass, field
from itertools import count
from uuid import UUID

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from temporal_threads.locks.protocol import CARRY_VERSION, DEFAULT_GRACE_SECONDS
from temporal_threads.locks.table import custody
from temporal_threads.locks.table.effects import ProbeHolders, PublishValidity
from temporal_threads.locks.table.tickets import due_at
from temporal_threads.proto.locks_pb2 import (
    Custody,
    Extend,
    Member,
    Notice,
    Release,
    Report,
    Request,
    Revoke,
    Ticket,
)
from tests.locks.simulated_lock import (
    GO_TIMEOUT_MS,
    RUN_ID,
    SimulatedLock,
    member,
    mutex_messages_in,
    notices_in,
    signal_of,
)

GO_GRACE_MS = DEFAULT_GRACE_SECONDS * 1000
LABELS = [{}, {"os": "linux"}, {"os": "mac"}, {"os": "linux", "gpu": "yes"}]
REFUSALS = (Notice.BUSY, Notice.QUEUE_FULL, Notice.PERMITS_DIFFER)

some = st.integers(0, 7)
rarely = st.sampled_from([False, False, False, True])
# How far a message gets before the next rule. Most go all the way, or few schedules would reach a
# lease.
paces = st.sampled_from(["prompt"] * 4 + ["unheard", "unsent", "unread", "in flight"])
all_terms = st.tuples(
    st.sampled_from([0, 0, 50, 200]),
    st.sampled_from([30, 300, 0]),
    rarely,
    rarely,
    st.sampled_from(LABELS),
)
kinds = st.sampled_from(["mutex", "semaphore", "pool"])
first_terms = st.lists(all_terms, min_size=3, max_size=3)
next_stages = st.sampled_from([Custody.CLAIMED, Custody.CLAIMED, Custody.UNCLAIMED, None])
hand_over_faults = st.sampled_from(
    [None] * 4 + ["host looks", "lock ends", "old run ends", "new run ends", "reset"]
)
custody_paces = st.sampled_from(["prompt", "unread", "in flight"])
hand_overs = st.lists(
    st.tuples(st.booleans(), hand_over_faults, next_stages, custody_paces), min_size=1, max_size=3
)


@dataclass(eq=False)
class Caller:
    """One request, and what its caller knows. A Go caller's request has no ID."""

    name: str
    request: Request
    grant: Notice | None = None
    done: bool = False
    closed: bool = False
    stopped_at: float = math.inf
    """The time from which its work is sure to have stopped, whatever its deadline."""
    may_be_revoked: bool = False
    rank: int | None = None
    """Where it belongs in the order of arrival."""
    asked_at: int = 0
    asked_once: bool = True
    reported: dict[str, float] = field(default_factory=dict)
    """Until when each reporter counts on the lock. A standing report has no limit."""
    takes_reports: bool = True
    """False once an operator has overridden them."""
    run_id: str = RUN_ID
    """Its workflow's latest run."""
    custody: Custody = field(default_factory=Custody)
    """The latest that any of its runs has sent."""

    @property
    def permits(self):
        return self.request.permits or 1

    @property
    def deadline(self):
        return self.grant.deadline_ms or math.inf

    @property
    def has_claimed(self):
        return self.custody.stage == Custody.CLAIMED

    @property
    def can_hand_over(self):
        is_at_work = self.grant and not self.done and math.inf not in self.reported.values()
        return self.request.carry and is_at_work and self.has_claimed

    def may_be_working(self, now):
        unreported = self.grant and min(self.stopped_at, self.deadline + self.request.grace_ms)
        return self.grant and now < max([unreported, *self.reported.values()])

    def end_standing_reports(self, at):
        self.reported = {who: at if t == math.inf else t for who, t in self.reported.items()}

    def suits(self, labels):
        return dict(self.request.labels).items() <= dict(labels).items()


def pick(items, index):
    return items[index % len(items)] if items else None


class LockMachine(RuleBasedStateMachine):
    """Plays the callers and the network. Each assertion begins with the promise that it checks."""

    @initialize(kind=kinds, first=first_terms)
    def start(self, kind, first):
        self.kind = kind
        self.lock = SimulatedLock(pool=kind == "pool")
        self.callers = {}
        self.to_lock, self.to_callers, self.ever_sent = [], [], []
        self.members = {}
        self.grants = {}
        """The caller of each token that the table has issued."""
        self.go_tokens_sent = set()
        self.memo = None
        self.arrivals = count(1)
        if kind == "pool":
            self.change_member("a", LABELS[1], False, "prompt")
        for terms in first:
            self.ask(terms, "prompt")

    @rule(terms=all_terms, pace=paces)
    def ask(self, terms, pace):
        timeout, grace, only_if_free, other_permits, labels = terms
        name = f"caller {len(self.callers)}"
        request = Request(id=name, run_id=RUN_ID, timeout_ms=timeout, grace_ms=grace)
        request.only_if_free, request.carry = only_if_free, self.next_caller_carries()
        self.callers[name] = Caller(name, request)
        if self.kind == "semaphore":
            request.permits = 1 if other_permits else 2
        elif self.kind == "pool":
            request.labels.update(labels)
        self.post(signal_of(request, name), pace)

    @rule(pace=paces)
    def ask_as_go(self, pace):
        if self.kind == "mutex":
            name = f"caller {len(self.callers)}"
            terms = Request(timeout_ms=GO_TIMEOUT_MS, grace_ms=GO_GRACE_MS)
            self.callers[name] = Caller(name, terms)
            self.post(signal_of(None, name), pace)

    @rule(index=some, still_working=rarely, pace=paces)
    def release_or_withdraw(self, index, still_working, pace):
        if caller := pick([c for c in self.active() if c.request.id or c.grant], index):
            self.let_go(caller, still_working and bool(caller.request.id))
            self.post(self.to_lock.pop(), pace)

    @rule(index=some, more=st.sampled_from([10, 400]), pace=paces)
    def extend(self, index, more, pace):
        if caller := pick([c for c in self.active() if c.grant and c.request.id], index):
            deadline = caller.grant.deadline_ms + more
            self.post(signal_of(Extend(id=caller.name, run_id=RUN_ID, deadline_ms=deadline)), pace)

    @rule(index=some, noticed=st.booleans())
    def close(self, index, noticed):
        if caller := pick(self.active(), index):
            self.close_run(caller)
        if noticed:
            self.probe()

    @rule(
        index=some,
        lasts_ms=st.sampled_from([500, 100, 0]),
        stopped=rarely,
        then_terminated=st.booleans(),
    )
    def report(self, index, lasts_ms, stopped, then_terminated):
        """A worker reports work that it has begun, or the holder does, which needs no renewal."""
        self.task()
        now = self.lock.now
        able = self.callers.values() if lasts_ms else self.active()
        working = [c for c in able if c.request.id and c.takes_reports and c.may_be_working(now)]
        if caller := pick(working, index):
            reporter = "worker" if lasts_ms else "holder"
            until = now + lasts_ms if lasts_ms else math.inf
            caller.reported[reporter] = now if stopped else until
            report = Report(id=caller.name, run_id=RUN_ID, reporter=reporter, lasts_ms=lasts_ms)
            report.stopped = stopped
            # A reporter sends one report at a time, so these are neither repeated nor overtaken.
            self.lock.receive(*signal_of(report))
            self.task()
            if then_terminated:
                self.terminate(loses_notices=False, hold_notices=False)

    @rule(index=st.none() | some, force=rarely, pace=paces)
    def revoke(self, index, force, pace):
        token = 0 if index is None else pick(list(self.grants)[::-1], index)
        self.post(signal_of(Revoke(token=token, force=force)), pace)

    @rule(name=st.sampled_from("abc"), labels=st.sampled_from(LABELS), remove=rarely, pace=paces)
    def change_member(self, name, labels, remove, pace):
        """This is also sent to a lock that is not a pool, which has to ignore it."""
        self.post(signal_of(member(name, labels=labels, remove=remove)), pace)

    @rule(index=some, pace=paces)
    def repeat(self, index, pace):
        if signal := pick(self.ever_sent[::-1], index):
            self.post(signal, pace)

    @rule(index=some, pace=paces)
    def repeat_a_request(self, index, pace):
        if caller := pick([c for c in self.callers.values() if c.request.id], index):
            self.post(signal_of(caller.request, caller.name), pace)

    @rule(index=some, to_lock=st.booleans())
    def overtake(self, index, to_lock):
        if to_lock and self.to_lock:
            self.arrive(self.to_lock.pop(index % len(self.to_lock)))
        elif self.to_callers:
            self.hear(*self.to_callers.pop(-1 - index % len(self.to_callers)))

    @rule(ms=st.sampled_from([1, 30, 50, 200, 300, GO_GRACE_MS]), worker_is_down=rarely)
    def wait(self, ms, worker_is_down):
        self.lock.now += ms
        if not worker_is_down:
            self.task()

    @rule()
    def roll_over(self):
        """The lock waits for its signals' acknowledgements, and sends no more meanwhile."""
        self.hear_all()
        self.task(hold_notices=True)
        before = self.lock.table.state()
        self.lock.roll_over()
        assert self.lock.table.state() == before, "rollover changed the table"
        self.note_memo(self.lock.table.validity())

    @rule(loses_notices=st.booleans(), hold_notices=st.booleans())
    def terminate(self, loses_notices, hold_notices):
        if loses_notices:
            self.to_callers.clear()
        unread = self.lock.inbox
        withdrawn = {signal.id for signal in unread if isinstance(signal, Release)}
        queue = [c for c in self.waiting() if c.asked_once and c.name not in withdrawn]
        for signal in unread:
            self.note_signal(signal)
        self.stop_lock()
        table = self.lock.table
        tickets = sorted([*table.holders.values(), *table.waiters.values()], key=lambda t: t.place)
        kept = [self.callers[ticket.workflow_id] for ticket in tickets]
        refused = {n.workflow_id for n in table.unsent if n.kind == Notice.PERMITS_DIFFER}
        queue = [caller for caller in queue if caller.name not in refused]
        assert [c for c in kept if c in queue] == queue, "order: the successor changed the queue"
        for caller in self.callers.values():
            caller.rank = None
        ranks = {ticket.place: next(self.arrivals) for ticket in tickets}
        for caller, ticket in zip(kept, tickets, strict=True):
            caller.rank = ranks[ticket.place]
        self.note_successor()
        self.task(hold_notices=hold_notices)

    @invariant()
    def leases_exclude_each_other(self):
        working = [c for c in self.callers.values() if c.may_be_working(self.lock.now)]
        for caller in working:
            rivals = [c.name for c in working if c.grant.member == caller.grant.member]
            assert len(rivals) <= caller.permits, f"exclusion: {rivals} are all at work"

    def teardown(self):
        """Once the faults stop, every caller is answered and the lock empties."""
        if sys.exception() or not hasattr(self, "lock"):
            return
        self.settle()
        if self.kind == "pool":
            self.change_member("a", LABELS[2], False, "prompt")
            self.change_member("b", LABELS[3], False, "prompt")
        for caller in self.active():
            if caller.request.id and not caller.grant:
                self.to_lock.append(signal_of(caller.request, caller.name))
        for _ in range(3 * len(self.callers) + 1):
            self.settle()
            self.leases_exclude_each_other()
            table = self.lock.table
            if holding := [caller for caller in self.active() if caller.grant]:
                self.let_go(holding[0], still_working=False)
            elif not table.holders:
                break
            else:
                self.lock.now = table.next_due() or self.lock.now
        stuck = [caller.name for caller in self.active() if caller.request.id]
        assert not stuck, f"progress: {stuck} had no answer"
        assert not table.holders and not table.waiters, "progress: a ticket is left behind"
        assert table.idle or self.kind == "pool", "progress: the lock would never end"

    def stop_lock(self):
        self.lock.terminate()

    def note_successor(self):
        self.note_grants(in_order=False)

    def close_run(self, caller):
        caller.done = caller.closed = True
        self.lock.closed_workflows.add(caller.name)
        caller.end_standing_reports(self.lock.now + caller.request.grace_ms)
        self.stop_within_grace(caller)

    def next_caller_carries(self):
        return False

    def active(self):
        return [caller for caller in self.callers.values() if not caller.done]

    def waiting(self):
        return [self.callers[ticket.workflow_id] for ticket in self.lock.table.waiters.values()]

    def post(self, signal, pace):
        if pace == "in flight":
            self.to_lock.append(signal)
            return
        self.arrive(signal)
        if pace != "unread":
            self.task(hold_notices=pace == "unsent")
        if pace == "prompt":
            self.hear_all()

    def arrive(self, signal):
        # A Go request has no ID, so its copy is another request.
        if len(signal[1]) == 2 or not signal[0].startswith("request"):
            self.ever_sent.append(signal)
        self.lock.receive(*signal)

    def settle(self):
        self.probe()
        while self.to_lock or self.to_callers or self.lock.table.unsent:
            while self.to_lock:
                self.arrive(self.to_lock.pop(0))
            self.hear_all()
            self.task()

    def probe(self):
        """Have the lock find its closed holders now, even if it has no reason to look."""
        for ticket in list(self.lock.table.holders.values()):
            if self.callers[ticket.workflow_id].closed and not ticket.request.carry:
                self.lock.table.holder_closed(ticket.token, self.lock.now)
        self.task()

    def task(self, hold_notices=False):
        """Step until the lock has heard from its mutexes and its probe."""
        lock, more = self.lock, True
        while more:
            while lock.inbox:
                self.read(lock.inbox[0])
            effects = lock.step(hold_notices=hold_notices)
            self.note_grants()
            self.note_effects(effects)
            lock.grant_loans(effects)
            more = mutex_messages_in(effects) or any(isinstance(e, ProbeHolders) for e in effects)
            if lock.continue_if_asked(effects):
                self.note_memo(lock.table.validity())
                more = True
        self.check_nothing_is_wasted()

    def note_effects(self, effects):
        for effect in effects:
            if isinstance(effect, PublishValidity):
                self.note_memo(effect.validity)
        for notice in (*notices_in(effects), *self.lock.table.unsent):
            self.callers[notice.workflow_id].asked_once &= notice.kind not in REFUSALS
        for notice in notices_in(effects):
            if not notice.id:
                assert notice.token not in self.go_tokens_sent, "exclusion: Go was granted twice"
                self.go_tokens_sent.add(notice.token)
            self.to_callers.append((notice, self.lock.machine))

    def read(self, signal):
        table, waited = self.lock.table, self.waiting()
        told = len(table.unsent)
        if isinstance(signal, Ticket):
            caller = self.callers[signal.workflow_id]
            known = caller in waited or any(
                ticket.workflow_id == caller.name for ticket in table.holders.values()
            )
            if not known:
                caller.rank, caller.asked_at = next(self.arrivals), self.lock.now
        self.note_signal(signal)
        self.lock.read()
        self.note_grants()
        new = [n for n in list(table.unsent)[told:] if n.kind in REFUSALS]
        for notice in new:
            self.callers[notice.workflow_id].asked_once = False
        present = {t.workflow_id for t in (*table.holders.values(), *table.waiters.values())}
        for caller in waited:
            withdrew = self.ends_wait(signal, caller)
            assert withdrew != (caller.name in present), f"progress: {caller.name} was mislaid"
            caller.asked_once &= not withdrew

    def ends_wait(self, signal, caller):
        return isinstance(signal, Release) and signal.id == caller.name

    def note_signal(self, signal):
        if isinstance(signal, Member) and self.kind == "pool":
            self.members.pop(signal.name, None)
            if not signal.remove:
                self.members[signal.name] = dict(signal.labels)
        elif isinstance(signal, Revoke):
            for caller in self.callers.values():
                is_meant = not signal.token or self.grants[signal.token] is caller
                caller.may_be_revoked |= is_meant
                if is_meant and signal.force:
                    caller.reported, caller.takes_reports = {}, False

    def note_grants(self, in_order=True):
        holders = sorted(self.lock.table.holders.values(), key=lambda ticket: ticket.token)
        new = [t for t in holders if self.grants.get(t.token) is not self.callers[t.workflow_id]]
        for position, ticket in enumerate(new):
            caller = self.callers[ticket.workflow_id]
            assert ticket.token > max(self.grants, default=0), "tokens: one did not rise"
            self.grants[ticket.token] = caller
            caller.asked_once = False
            labels = self.members.get(ticket.member) if self.kind == "pool" else {}
            assert labels is not None and caller.suits(labels), "members: one was granted wrongly"
            self.note_grant(caller, ticket)
            if caller.rank:
                later = [self.callers[t.workflow_id] for t in new[position + 1 :]]
                for other in self.waiting() + later if in_order else ():
                    passed = other.rank and self.goes_before(other, caller) and other.suits(labels)
                    assert not passed, f"order: {caller.name} went before {other.name}"

    def note_grant(self, caller, ticket):
        pass

    def goes_before(self, caller, other):
        return caller.rank < other.rank

    def could_be_granted(self, caller):
        holders = self.lock.table.holders.values()
        if self.kind != "pool":
            return len(holders) < caller.permits
        free = self.members.keys() - {ticket.member for ticket in holders}
        return any(caller.suits(self.members[name]) for name in free)

    def check_nothing_is_wasted(self):
        for caller in self.waiting():
            assert not caller.request.only_if_free, "progress: a try_lock is waiting"
            assert not self.could_be_granted(caller), f"progress: {caller.name} waits for nothing"
        for ticket in self.lock.table.holders.values():
            due = due_at(ticket) or math.inf
            assert due > self.lock.now, "progress: a lease is overdue"
            assert (self.lock.timer_at or math.inf) <= due, "progress: no timer will end a lease"

    def note_memo(self, memo):
        self.memo = memo
        for caller in self.callers.values():
            if caller.grant:
                self.read_memo(caller)

    def read_memo(self, caller):
        """Do as a holder's activities do, whose grace begins when the memo ends the lease."""
        token, memo = caller.grant.token, self.memo
        if token > memo.through or caller.done or caller.deadline <= self.lock.now:
            return
        if token not in memo.deadlines_ms:
            assert caller.may_be_revoked, f"exclusion: {caller.name} lost its lease for no reason"
            self.stop_within_grace(caller)

    def stop_within_grace(self, caller):
        caller.stopped_at = min(caller.stopped_at, self.lock.now + caller.request.grace_ms)

    def let_go(self, caller, still_working):
        caller.done = True
        self.stop_within_grace(caller)
        if not still_working:
            caller.stopped_at = self.lock.now
        caller.end_standing_reports(caller.stopped_at)
        release = Release(
            id=caller.name, run_id=RUN_ID, unquiet=still_working, outcome=Notice.RELEASED
        )
        release.unused = not caller.grant
        self.to_lock.append(signal_of(release if caller.request.id else caller.grant.token))

    def hear_all(self):
        while self.to_callers:
            self.hear(*self.to_callers.pop(0))

    def hear(self, notice, sender):
        """Do what a caller does with a notice. The real code is in locks/in_workflow/."""
        caller, granted = self.callers[notice.workflow_id], notice.kind == Notice.GRANTED
        is_for_latest_run = not notice.id or custody.addressee(notice) in ("", caller.run_id)
        is_news = notice.kind in (Notice.EXTENDED, Notice.REVOKED)
        assert is_for_latest_run or not is_news, f"custody: news missed the run of {caller.name}"
        arrived = is_for_latest_run and not caller.closed
        sender.notice_sent(notice, self.lock.now, arrived=arrived)
        if not arrived:
            self.note_grants()
        elif caller.done:
            if granted and not caller.may_be_working(self.lock.now):
                self.to_lock.append(signal_of(Release(id=caller.name, run_id=RUN_ID, unused=True)))
        elif notice.kind == Notice.REVOKED:
            # A holder whose report stands goes on waiting for that work.
            if math.inf not in caller.reported.values():
                self.let_go(caller, still_working=bool(caller.grant))
        elif caller.grant is None and granted:
            caller.grant = notice
            if notice.token <= self.memo.through and notice.token not in self.memo.deadlines_ms:
                # No activity starts under a lease that has ended.
                caller.stopped_at = self.lock.now
            self.read_memo(caller)
        elif caller.grant is None:
            caller.done = notice.kind in REFUSALS
        elif notice.kind == Notice.EXTENDED and notice.token == caller.grant.token:
            deadline = notice.deadline_ms
            if self.lock.now < caller.deadline < deadline:
                caller.grant.deadline_ms = deadline


class CarryMachine(LockMachine):
    """The same, but most callers carry their leases over continue-as-new."""

    @initialize(kind=kinds, first=first_terms, runs=hand_overs)
    def start(self, kind, first, runs):
        self.run_numbers = count(1)
        super().start(kind, first)
        self.continue_as_new(0, runs)

    @rule(index=some, runs=hand_overs)
    def continue_as_new(self, index, runs):
        caller = pick([c for c in self.active() if c.can_hand_over], index)
        for run in runs:
            if caller and caller.can_hand_over:
                self.hand_over(caller, *run)

    def hand_over(self, caller, is_read, fault, stage, pace):
        """A run closes once its hand-over is in the lock's history. The next may be silent."""
        self.announce(caller, Custody.HANDED_OVER, "prompt" if is_read else "unread")
        if fault == "old run ends" or caller.done:
            self.close_run(caller)
            return
        next_run_id = str(UUID(int=next(self.run_numbers)))
        self.lock.next_runs[caller.name, caller.run_id] = next_run_id
        caller.run_id = next_run_id
        if fault == "host looks":
            self.host_looks(pace)
        elif fault == "lock ends":
            self.terminate(loses_notices=False, hold_notices=False)
        if stage is not None and not caller.done:
            self.announce(caller, stage, pace)
        if fault in ("new run ends", "reset"):
            self.close_run(caller)
        if fault == "reset":
            # The run that a reset makes has lost the lease, and lets go of it in its own name.
            release = Release(id=caller.name, run_id=str(UUID(int=next(self.run_numbers))))
            self.post(signal_of(release), pace)

    @rule(index=some, pace=paces)
    def claim(self, index, pace):
        if caller := pick([c for c in self.active() if not c.has_claimed], index):
            self.announce(caller, Custody.CLAIMED, pace)

    @rule(pace=paces)
    def host_looks(self, pace):
        """A host goes by the table of the latest step, whatever signals have come since."""
        carried = [t for t in self.lock.table.holders.values() if t.request.carry]
        for message in self.lock.news_of_closed(carried):
            self.post(signal_of(message), pace)

    @invariant()
    def an_older_host_cannot_read_a_carried_lease(self):
        state = self.lock.table.state()
        carries = any(t.request.carry for t in (*state.holders, *state.waiters))
        if carries or not state.unsent:
            assert carries == (state.version == CARRY_VERSION), "version: the state has another"

    def next_caller_carries(self):
        return len(self.callers) % 3 != 2

    def probe(self):
        super().probe()
        self.host_looks("unheard")

    def settle(self):
        """With every message delivered, the lock knows whether each valid lease is claimed."""
        super().settle()
        for ticket in self.lock.table.valid_holders():
            caller = self.callers[ticket.workflow_id]
            if caller.grant and caller.grant.token == ticket.token:
                is_right = bool(custody.is_unclaimed(ticket)) != caller.has_claimed
                assert is_right, f"custody: the status of {caller.name} is wrong"

    def announce(self, caller, stage, pace):
        number, token = caller.custody.number + 1, caller.grant.token
        caller.custody = Custody(token=token, number=number, run_id=caller.run_id, stage=stage)
        self.post(signal_of(caller.custody), pace)
