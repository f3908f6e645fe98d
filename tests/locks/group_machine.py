"""The machine of loan_machine.py, with groups, priorities, readers, drains and resets.

Two pools share two racks, each with a phone and a host. The machine works out by brute force who
could be served, and so knows nothing of how a pool plans.
"""

import sys
from itertools import count, permutations
from random import Random

from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from temporal_threads.locks.protocol import LAB_VERSION
from temporal_threads.proto.locks_pb2 import Drain, Group, Member, Notice, Release, Request
from tests.locks.loan_machine import AGES, POOLS, Caller, LoanMachine, hops
from tests.locks.simulated_lock import RUN_ID, member, signal_of
from tests.locks.table_machine import pick, rarely, some
from tests.locks.terms_machine import HOUR, PRIORITIES, check_version, seeds, standing

LINUX, MAC, RACK = {"os": "linux"}, {"os": "mac"}, {"rack": "1"}
MEMBERS = {
    "a": {**LINUX, "rack": "1"},
    "b": {**MAC, "rack": "1"},
    "c": {**MAC, "rack": "2"},
    "d": {**LINUX, "rack": "2"},
}
SHAPES = [
    ([LINUX, MAC], ["rack"]),
    ([RACK, RACK], []),
    ([{}, LINUX, LINUX], []),
    ([MAC, {}], ["os"]),
    ([MAC, LINUX], []),
    ([{}] * 4, []),
]
STEPS = ["group", "group", "single", "any", "end", "end", "loss", "close", "member", "time"]

pools, names = st.sampled_from(POOLS), st.sampled_from(list(MEMBERS))
any_lock = st.sampled_from([*POOLS, *POOLS, *(f"mutex:n:{name}" for name in MEMBERS)])
changes = st.sampled_from(["drain", "restore", "remove", "add"])
shapes, priorities = st.sampled_from(SHAPES), st.sampled_from(PRIORITIES)


def suits(name, request):
    return dict(request.labels).items() <= MEMBERS[name].items()


def serves(chosen, parts):
    """Say whether these members, in this order, are what the requests ask for."""
    values = {tuple(MEMBERS[name][key] for key in parts[0].request.group.same) for name in chosen}
    suited = all(suits(name, part.request) for name, part in zip(chosen, parts, strict=True))
    return suited and len(values) == 1 and len(set(chosen)) == len(parts)


class GroupMachine(LoanMachine):
    """Each assertion begins with the promise that it checks."""

    members = MEMBERS

    @initialize(
        held=st.lists(any_lock, max_size=3), groups=st.lists(st.tuples(pools, shapes), max_size=2)
    )
    def start(self, held, groups):
        self.parts = {}
        """For each caller, all those of its group, or itself alone."""
        self.arrived = {}
        """When each request reached its lock, and a number that rises."""
        self.arrivals = count()
        self.present = {pool: set() for pool in POOLS}
        self.drained = {pool: set() for pool in POOLS}
        self.untold = set()
        """The members whose latest leases were lost."""
        self.newly_granted, self.order_of_grants, self.depth = [], [], 0
        super().start()
        for lock_id in held:
            self.ask(lock_id, False, {}, 50)
        for pool, shape in groups:
            self.ask_as_group(pool, shape, 0, False, False, 50)

    @rule(seed=seeds)
    def be_busy(self, seed):
        """Take many ordinary steps, as ``TermsMachine`` does."""
        random = Random(seed)
        for _ in range(10):
            hops, priority = random.choice([0, 2, 50, 50]), random.choice(PRIORITIES)
            pool, lock_id = random.choice(POOLS), random.choice(list(self.locks))
            match random.choice(STEPS):
                case "group":
                    self.ask_as_group(pool, random.choice(SHAPES), priority, False, False, hops)
                case "single":
                    self.ask(pool, False, random.choice([{}, LINUX, MAC]), hops, priority)
                case "any":
                    self.ask(lock_id, random.random() < 0.2, {}, hops, priority)
                case "end":
                    self.release_or_withdraw(random.randrange(8), hops)
                case "loss":
                    self.abandon(random.randrange(8), hops)
                case "close":
                    self.close_while_waiting(random.randrange(8), hops)
                    self.ask(pool, False, {}, hops)
                    self.leave_alone()
                case "member":
                    name, how = random.choice("abcd"), random.choice(["drain", "restore"])
                    self.change_member(pool, name, how, hops, is_unread=random.random() < 0.5)
                case "time":
                    self.wait(random.choice([3_500, 60_000, HOUR]), hops)

    @rule(
        lock_id=any_lock,
        only_if_free=rarely,
        wants=st.sampled_from([{}, LINUX, MAC, RACK]),
        hops=hops,
        priority=priorities,
        shared=rarely,
    )
    def ask(self, lock_id, only_if_free, wants, hops, priority=0, shared=False):
        terms = {"labels": wants} if lock_id in POOLS else {"shared": shared}
        caller = self.new_caller(lock_id, only_if_free=only_if_free, priority=priority, **terms)
        self.parts[caller] = [caller]
        self.tell(lock_id, caller.request, caller.request.id)
        self.carry(hops)

    @rule(pool=pools, shape=shapes, priority=priorities, tries=rarely, is_late=rarely, hops=hops)
    def ask_as_group(self, pool, shape, priority, tries, is_late, hops):
        (slots, same), parts = shape, []
        group_id = f"group {len(self.callers)}"
        for index, labels in enumerate(slots):
            group = Group(id=group_id, index=index, size=len(slots), same=same)
            terms = {"labels": labels, "priority": priority, "only_if_free": tries}
            parts.append(self.new_caller(pool, group=group, **terms))
        self.parts |= dict.fromkeys(parts, parts)
        for part in parts:
            signal = signal_of(part.request, part.request.id)
            if is_late and part is parts[0]:
                self.in_flight.append((pool, signal, ""))
            else:
                self.arrive(pool, signal)
                self.task(pool)
        self.carry(hops)

    @rule(index=some, hops=hops)
    def close_while_waiting(self, index, hops):
        if caller := pick([c for c in self.waiting() if c.lock_id in POOLS], index):
            for part in self.parts[caller]:
                part.done = True
                self.locks[part.lock_id].closed_workflows.add(part.request.id)
            self.task(caller.lock_id)
        self.carry(hops)

    @rule(index=some, hops=hops)
    def abandon(self, index, hops):
        if caller := pick([c for c in self.active() if c.resource and not c.is_reported], index):
            caller.done = True
            self.untold.add(caller.resource)
            release = Release(id=caller.request.id, run_id=RUN_ID, outcome=Notice.LOST)
            self.tell(caller.lock_id, release)
        self.carry(hops)

    @rule(pool=pools, name=names, how=changes, hops=hops, is_unread=st.booleans())
    def change_member(self, pool, name, how, hops, is_unread=False):
        change = Member(version=LAB_VERSION, name=name, restore=how == "restore")
        if how in ("add", "remove"):
            change = member(name, labels=MEMBERS[name], remove=how == "remove")
            (self.present[pool].add if how == "add" else self.present[pool].discard)(name)
        if how == "drain":
            change.drain.CopyFrom(Drain(by="an operator"))
            self.drained[pool] |= {name} & self.present[pool]
        elif how != "add":
            self.drained[pool].discard(name)
        self.locks[pool].receive(*signal_of(change))
        if is_unread:
            self.terminate(pool, loses_signals=False)
        self.task(pool)
        self.carry(hops)

    @rule(lock_id=any_lock, how=st.sampled_from(["rolls over", "terminated", "reset"]))
    def roll_over(self, lock_id, how):
        lock = self.locks[lock_id]
        if how == "terminated":
            self.terminate(lock_id, loses_signals=False)
            return
        before = lock.table.state()
        if how == "reset":
            lock.reset()
        lock.roll_over()
        after = lock.table.state()
        kept = (after.holders, after.waiters) == (before.holders, before.waiters)
        assert kept or how == "reset", "rollover changed the table"
        self.task(lock_id)

    @rule(ms=st.sampled_from([HOUR, 2 * HOUR]), hops=hops)
    def age(self, ms, hops):
        self.wait(ms, hops)

    @rule()
    def leave_alone(self):
        """With no holder leaving, whoever still waits in the end has a reason to."""
        for _ in range(7):
            self.fall_silent()
            if not (idle := [c.request.id for c in self.waiting() if not self.must_wait(c)]):
                return
            # A group may keep a loan for as long again as it has waited.
            earliest = min(self.arrived[caller][0] for caller in self.waiting())
            self.pass_time(max(60_000, self.now() - earliest))
            self.fall_silent()
            for caller in self.waiting():
                self.tell(caller.lock_id, caller.request, caller.request.id)
        raise AssertionError(f"idle: {idle} wait for nothing")

    def teardown(self):
        if hasattr(self, "locks") and not sys.exception():
            self.leave_alone()
        super().teardown()

    # What the machine knows of the locks.

    def now(self):
        return max(lock.now for lock in self.locks.values())

    def waiting(self):
        return [caller for caller in self.active() if not caller.resource]

    def standing_of(self, caller):
        """A group's is that of its last request to arrive. Until then it has none."""
        if all(part in self.arrived for part in self.parts[caller]):
            last = max(self.arrived[part] for part in self.parts[caller])
            return standing(caller.request, *last, self.now())
        return (9, 0)

    def ahead_of(self, caller):
        others = (c for c in self.waiting() if c.lock_id == caller.lock_id)
        return [c for c in others if self.standing_of(c) < self.standing_of(caller)]

    def must_wait(self, caller):
        holding = [c for c in self.active() if c.resource]
        if caller.request.only_if_free:
            return False
        if name := self.mutexes.get(caller.lock_id):
            # A reader may be behind a pool's request, which the machine does not rank.
            return any(c.resource == name for c in holding)
        pool, parts = caller.lock_id, self.parts[caller]
        free = self.present[pool] - self.drained[pool] - {c.resource for c in holding}
        groups = {c.request.group.id: self.parts[c] for c in self.ahead_of(caller)}
        offered = sorted(self.present[pool] - self.drained[pool])
        for group in (each for group_id, each in groups.items() if group_id):
            # A group that could ever be served may have reserved any member that would serve it.
            ways = [way for way in permutations(offered, len(group)) if serves(way, group)]
            free -= {name for way in ways for name in way}
        return not any(serves(way, parts) for way in permutations(free, len(parts)))

    def fall_silent(self):
        self.carry(1_000)
        assert not self.in_flight, "progress: the locks never fall silent"

    def new_caller(self, lock_id, **terms):
        name = f"caller {len(self.callers)}"
        request = Request(version=LAB_VERSION, id=name, run_id=RUN_ID, grace_ms=AGES, **terms)
        self.callers[name] = Caller(lock_id, request)
        return self.callers[name]

    def add_members(self):
        for pool in POOLS:
            for name in MEMBERS:
                self.change_member(pool, name, "add", 0)
                self.change_member(pool, name, "restore", 0)

    def let_go(self, caller):
        """A group's requests are withdrawn together. Its leases are released one by one."""
        if caller.resource:
            super().let_go(caller)
            return
        parts = [part for part in self.parts[caller] if not part.done]
        for part in parts:
            part.done = True
        for part in parts:
            self.decline(part)

    def decline(self, caller):
        self.tell(caller.lock_id, Release(id=caller.request.id, run_id=RUN_ID, unused=True))

    def task(self, lock_id):
        lock = self.locks[lock_id]
        for message in lock.inbox:
            if caller := self.callers.get(getattr(message, "workflow_id", "")):
                self.arrived.setdefault(caller, (lock.now, next(self.arrivals)))
        self.depth += 1
        super().task(lock_id)
        waiters = [ticket for ticket in lock.machine.watched if not ticket.token]
        for news in lock.news_of_closed(waiters)[:1]:
            self.tell(lock_id, news)
        self.depth -= 1
        if not self.depth:
            check_version(lock.table.state())
            self.check_new_grants()

    def hear(self, caller, notice):
        is_grant = notice.kind == Notice.GRANTED
        if caller.done and is_grant:
            self.decline(caller)
        is_new = is_grant and not caller.done and not caller.resource
        super().hear(caller, notice)
        if is_new:
            self.newly_granted.append(caller)
            self.order_of_grants.append(caller)
            is_true = notice.previous != Notice.RELEASED or caller.resource not in self.untold
            assert is_true, f"outcome: {notice.id} was not told of a loss"
            if not caller.request.shared:
                self.untold.discard(caller.resource)

    def check_new_grants(self):
        granted, self.newly_granted = self.newly_granted, []
        for caller in (each for each in granted if each.lock_id in POOLS):
            pool, parts, name = caller.lock_id, self.parts[caller], caller.request.id
            is_offered = caller.resource in self.present[pool] - self.drained[pool]
            assert is_offered, f"drain: {name} got a member that is drained or removed"
            assert all(part in granted for part in parts), f"group: {name} was granted alone"
            chosen = [part.resource for part in parts]
            assert serves(chosen, parts), f"group: {chosen} is not what {name} asked for"
            for other in self.ahead_of(caller):
                group = self.parts[other]
                passed = any(serves(way, group) for way in permutations(chosen, len(group)))
                assert not passed, f"order: {name} went before {other.request.id}"


class StarvationMachine(GroupMachine):
    """The same, but in the end rivals keep coming, so that the members are never all free."""

    @initialize(
        held=st.lists(any_lock, max_size=3),
        groups=st.lists(st.tuples(pools, shapes), min_size=1, max_size=2),
        rivals=st.sets(st.sampled_from(["direct", "readers", "singles", "groups"]), min_size=1),
        priority=st.sampled_from([0, 1]),
    )
    def start(self, held, groups, rivals, priority):
        self.rivals, self.priority = rivals, priority
        super().start(held, [])
        self.late_groups = groups

    def teardown(self):
        if sys.exception() or not hasattr(self, "locks"):
            return
        self.add_members()
        self.send_rivals([])
        for pool, shape in self.late_groups:
            self.ask_as_group(pool, shape, 0, False, False, 0)
        self.ask("mutex:n:a", False, {}, 0)
        watched = self.waiting()
        for _ in range(300):
            if not (watched := [caller for caller in self.waiting() if caller in watched]):
                return
            self.send_rivals(watched)
            if holding := [caller for caller in self.active() if caller.resource]:
                self.let_go(min(holding, key=self.order_of_grants.index))
            self.fall_silent()
            self.pass_time(HOUR // 4)
            self.fall_silent()
            for caller in watched:
                self.tell(caller.lock_id, caller.request, caller.request.id)
        raise AssertionError(f"starvation: {[c.request.id for c in watched]} are always passed")

    def send_rivals(self, watched):
        """Each lock that the rivals use gets another, unless one is waiting there."""
        for lock_id in self.locks:
            for _ in range(2):
                self.fall_silent()
                if any(c.lock_id == lock_id and c not in watched for c in self.waiting()):
                    break
                self.send_rival(lock_id)

    def send_rival(self, lock_id):
        if lock_id not in POOLS:
            if self.rivals & {"direct", "readers"}:
                holding = [c for c in self.active() if c.lock_id == lock_id]
                if len(holding) < 2:
                    self.ask(lock_id, False, {}, 0, self.priority, "readers" in self.rivals)
        elif "groups" in self.rivals and lock_id == POOLS[1]:
            shape = pick(SHAPES, len(self.callers))
            self.ask_as_group(lock_id, shape, self.priority, False, False, 0)
        elif "singles" in self.rivals:
            self.ask(lock_id, False, {}, 0, self.priority)
