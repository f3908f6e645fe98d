"""Readers, priorities, counts, sizes, drains, outcomes and groups, with no server."""

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from temporal_threads.locks.protocol import LAB_VERSION
from temporal_threads.locks.recovery.rebuild import TableRebuilder
from temporal_threads.locks.recovery.recorded_policy import RecordedPolicy
from temporal_threads.locks.table import assignment, group_service, outcomes, ranking
from temporal_threads.locks.table import table as table_module
from temporal_threads.locks.table.group_service import GroupService
from temporal_threads.locks.table.loans import Loans
from temporal_threads.locks.table.planning import Planner
from temporal_threads.locks.table.policies import permits, pool
from temporal_threads.locks.table.policies.permits import PermitPolicy
from temporal_threads.locks.table.policies.pool import PoolPolicy
from temporal_threads.locks.table.policy import NextGrant
from temporal_threads.locks.table.step import LockStateMachine
from temporal_threads.locks.table.table import Table
from temporal_threads.proto.locks_pb2 import (
    Drain,
    Group,
    Member,
    Notice,
    Release,
    Request,
    Resize,
    Revoke,
)
from tests.locks.group_machine import LINUX, GroupMachine, StarvationMachine
from tests.locks.loan_machine import POOLS
from tests.locks.simulated_lock import (
    SimulatedLock,
    member,
    mutex_messages_in,
    signal_of,
)
from tests.locks.terms_machine import TermsMachine
from tests.locks.test_table import (
    SCHEDULES,
    SEEDED,
    ask,
    assert_can_be_carried,
    assert_finds,
    counting_lines,
    fill,
    first_version,
    ignored,
    release,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "schedules", "steps"),
    [
        (TermsMachine, SCHEDULES, 30),
        (GroupMachine, SCHEDULES // 2, 30),
        (StarvationMachine, SCHEDULES // 4, 8),
    ],
)
def test_every_schedule_keeps_the_promises(machine, schedules, steps):
    these = settings(SEEDED, max_examples=schedules, stateful_step_count=steps)
    run_state_machine_as_test(machine, settings=these)


def a_writer_joins_readers(right):
    return lambda policy, waiter: (
        policy._readers == len(policy._table.holders) or right(policy, waiter)
    )


def every_count_is_one(right):
    return lambda ticket: min(right(ticket), permits.MAX_READERS)


def never_shrinks(right):
    return lambda policy, waiter: max(
        right(policy, waiter), waiter.request.permits * permits.MAX_READERS
    )


def whoever_fits_goes(right):
    def next_grant(policy):
        return next((NextGrant(each) for each in policy._queue if policy._fits(each)), None)

    return next_grant


def nobody_rises(right):
    return lambda waiter, now, ageing_ms: right(waiter, 0, ageing_ms)


def forgets_waits(right):
    def state(rebuilder, closed_at):
        found = right(rebuilder, closed_at)
        for ticket in found.waiters:
            ticket.asked_ms = 0
        return found

    return state


def readers_take_turns(right):
    return lambda ticket: max(right(ticket), permits.MAX_READERS)


def nobody(right):
    return lambda *args: []


def forgets_sizes(right):
    return lambda policy, message, now: isinstance(message, Resize) or right(policy, message, now)


def adding_restores(right):
    return lambda change, before, now: right(change, None if change.mutex_id else before, now)


def ends_when_idle(right):
    return property(lambda policy: True)


def only_when_full(right):
    return lambda machine, history: history.share >= 1


def all_is_well(right):
    return lambda *args: Notice.RELEASED


def never_deferred(right):
    def start_lease(table, ticket, now, *, token, member, deadline_ms):
        timeout = ticket.request.timeout_ms
        right(table, ticket, now, token=token, member=member, deadline_ms=timeout and now + timeout)

    return start_lease


def names_of(value):
    return getattr(value, "__name__", value).rpartition(".")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "bug", "finding"),
    [
        (PermitPolicy, "_fits", a_writer_joins_readers, "exclusion"),
        (permits, "_shares_of", every_count_is_one, "exclusion"),
        (PermitPolicy, "_shares_for", never_shrinks, "exclusion"),
        (PermitPolicy, "next_grant", whoever_fits_goes, "order"),
        (ranking, "level_of", nobody_rises, "(order|progress|watch|ageing)"),
        (TableRebuilder, "state", forgets_waits, "order"),
        (permits, "_shares_of", readers_take_turns, "(progress|watch)"),
        (PermitPolicy, "_too_large", ignored, "progress"),
        (PermitPolicy, "next_due", ignored, "ageing"),
        (PermitPolicy, "obstructing_waiters", nobody, "watch"),
        (RecordedPolicy, "receive", forgets_sizes, "settings"),
        (pool, "member_after", adding_restores, "(settings|members)"),
        (PermitPolicy, "idle", ends_when_idle, "settings"),
        (table_module, "version_of_state", first_version, "version"),
        (table_module, "version_of_request", first_version, "version"),
        (LockStateMachine, "_must_roll_over", only_when_full, "version"),
        (outcomes, "take", all_is_well, "outcome"),
        (Table, "start_lease", never_deferred, "deadline"),
        (Table, "set_deadline", ignored, "deadline"),
    ],
    ids=names_of,
)
def test_the_machine_for_terms_finds_a_planted_bug(monkeypatch, owner, method, bug, finding):
    assert_finds(TermsMachine, monkeypatch, owner, method, bug, finding)


def grants_what_is_free(right):
    def _reserve(planner, leader, found):
        parts = planner._groups.parts_with(leader)
        for part, name, readiness in zip(parts, found.names, found.readiness, strict=True):
            if readiness <= assignment.Readiness.FREE:
                planner._plan.grants.append(NextGrant(part, name))
        right(planner, leader, found)

    return _reserve


def any_rack(right):
    return lambda unclaimed, shape: [()]


def by_arrival(right):
    return lambda ranking, waiter: (0, waiter.place)


def drains_in_vain(right):
    return lambda change, before, now: (
        before if change.HasField("drain") else right(change, before, now)
    )


def keeps_for_ever(right):
    return lambda service, loan, is_wanted: (
        loan.member in service._reservations or right(service, loan, is_wanted=is_wanted)
    )


def never_queues(right):
    return lambda loans, loan, priority: loans.give_back(loan)


def always_yields(right):
    return 10**6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "owner", "method", "bug", "finding"),
    [
        (GroupMachine, Planner, "_reserve", grants_what_is_free, "group"),
        (GroupMachine, assignment.Unclaimed, "_shared_labels", any_rack, "group"),
        (GroupMachine, ranking.Ranking, "key", by_arrival, "(order|idle)"),
        (GroupMachine, pool, "member_after", drains_in_vain, "drain"),
        (GroupMachine, GroupService, "keeps", keeps_for_ever, "(idle|progress)"),
        (GroupMachine, GroupService, "reserving_leaders", nobody, "idle"),
        (GroupMachine, Loans, "refused", never_queues, "progress"),
        (GroupMachine, PoolPolicy, "take_outcome", all_is_well, "outcome"),
        (StarvationMachine, group_service, "_YIELDS_BEFORE_KEEPING", always_yields, "starvation"),
    ],
    ids=names_of,
)
def test_the_machines_for_groups_find_a_planted_bug(
    monkeypatch, machine, owner, method, bug, finding
):
    assert_finds(machine, monkeypatch, owner, method, bug, finding)


def new_ask(name, **terms):
    request = ask(name, **terms)
    request.version = LAB_VERSION
    return request


def resize(size):
    return Request(version=LAB_VERSION, resize=Resize(permits=size))


def drain(name, text=""):
    return Member(version=LAB_VERSION, name=name, drain=Drain(by=text, reason=text))


def group(name, slots, same=(), **terms):
    return [
        new_ask(
            f"{name}/{index}",
            labels=labels,
            group=Group(id=str(name), index=index, size=len(slots), same=same),
            **terms,
        )
        for index, labels in enumerate(slots)
    ]


@pytest.mark.parametrize("is_told_first", [False, True])
def test_a_semaphores_successor_tells_each_loss_once(is_told_first):
    def told(name):
        [grant] = lock.task(ask(name, permits=2))
        lock.task(release(name))
        return grant.previous

    lock = SimulatedLock()
    _, lost = lock.task(ask("stays", permits=2), ask("lost", permits=2))
    lock.task(Revoke(token=lost.token))
    before = [told("before")] if is_told_first else []
    lock.terminate()
    lock.task(release("stays"))
    assert [*before, told("a"), told("b")][:2] == [Notice.LOST, Notice.RELEASED]


def test_a_group_does_not_take_a_later_waiters_loans_only_to_give_them_back():
    """Each pool has a group that waits for held members, and a single request behind it."""
    machine = GroupMachine()
    machine.start(["mutex:n:a", "mutex:n:d"], [])
    for pool_id in POOLS:
        machine.ask_as_group(pool_id, ([{}, LINUX, LINUX], []), 0, False, False, 50)
    for pool_id in POOLS:
        machine.ask(pool_id, False, {}, 0)
    machine.fall_silent()
    machine.leave_alone()


@pytest.mark.parametrize("waiter", [ask("single"), *group("g", [{}])], ids=["single", "group"])
def test_a_successor_withdraws_its_request_for_a_member_that_was_drained_meanwhile(waiter):
    lock = SimulatedLock(pool=True)
    lock.task(member("m"))
    lock.receive(*signal_of(waiter))
    lock.read()
    [asked] = mutex_messages_in(lock.step())
    lock.receive(*signal_of(drain("m")))
    lock.terminate()
    [withdrawn] = mutex_messages_in(lock.step())
    assert isinstance(withdrawn.message, Release) and withdrawn.message.id == asked.message.id


LONG = {"timeout_ms": 3 * 10**12, "grace_ms": 3 * 10**12, "priority": 5}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terms", "then"),
    [
        ({"shared": True, "deadline_deferred": True}, []),
        ({"permits": 1_000, "count": 2, "carry": True}, []),
        ({"permits": 1}, [resize(1_000)]),
    ],
    ids=["readers", "counts", "grown when full"],
)
def test_a_table_full_of_new_terms_fits_a_payload(terms, then):
    lock = SimulatedLock()
    fill(lock, "w" * 300, lambda number: new_ask(number, **LONG, **terms))
    lock.task(*then)
    assert len(lock.table.holders) >= 500
    lock.task(Revoke(reason="r" * 4_000), hold_notices=True)
    assert_can_be_carried(lock)


@pytest.mark.slow
def test_a_pool_full_of_drains_and_groups_fits_a_payload():
    def part(number):
        return group(number // 2, [{}, {"os": "mac"}], ["rack"], **LONG)[number % 2]

    lock, names = SimulatedLock(pool=True), [f"bot-{number}" for number in range(1_000)]
    lock.task(*(member(name, labels={"os": "mac", "rack": "1"}) for name in names))
    lock.task(*(drain(name, "\x01" * 40) for name in names))
    fill(lock, "w" * 64, part)
    lock.task(*(drain(name, "\x01" * 500) for name in names))
    assert_can_be_carried(lock)
    assert len(lock.table.policy.drained) == len(names)
    lock.task(*(Member(version=LAB_VERSION, name=name, restore=True) for name in names))
    assert len(lock.table.holders) == len(names)
    lock.task(Revoke(reason="r" * 4_000), hold_notices=True)
    assert_can_be_carried(lock)


PHONE, HOST = {"kind": "phone"}, {"kind": "host"}


def lab_with(racks, slots_of):
    """Give a pool whose hosts are all held, with a group waiting for each rack's phone."""
    lock = SimulatedLock(pool=True)
    for rack in map(str, range(racks)):
        for kind in (PHONE, HOST):
            labels = {**kind, "rack": rack, "name": f"{kind['kind']} {rack}"}
            lock.receive(*signal_of(member(labels["name"], labels=labels)))
    lock.task(*(ask(rack, labels=HOST) for rack in range(racks)))
    lock.task(*(part for n in range(racks) for part in group(n, slots_of(n), ["rack"])))
    return lock


@pytest.mark.parametrize(
    "slots_of",
    [lambda n: [PHONE, HOST], lambda n: [HOST, {"name": f"phone {n}"}]],
    ids=["all alike", "each for its own phone"],
)
def test_a_plan_does_not_look_at_every_rack_for_every_group(slots_of):
    def cost(racks):
        lock = lab_with(racks, slots_of)
        with counting_lines() as counted:
            assert [notice.kind for notice in lock.task(release(0))] == [Notice.GRANTED] * 2
        return counted[0]

    assert cost(100) < 5 * cost(25)


def test_a_batch_of_contended_loans_is_planned_for_once():
    def cost(racks):
        lock = SimulatedLock(pool=True)
        lock.task(*(member(str(n)) for n in range(2 * racks)))
        for part in (part for n in range(racks) for part in group(n, [{}, {}])):
            lock.receive(*signal_of(part))
            lock.read()
        for mutex_id, request, _ in mutex_messages_in(lock.step()):
            grant = Notice(kind=Notice.GRANTED, lock_id=mutex_id, id=request.id, contended=True)
            lock.receive(*signal_of(grant))
        with counting_lines() as counted:
            assert len(lock.task()) == 2 * racks
        return counted[0]

    assert cost(32) < 5 * cost(8)
