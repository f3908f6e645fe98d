"""The lock table and its recovery, with no server."""

import os
import sys
from contextlib import contextmanager

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from temporal_threads import Limits
from temporal_threads.locks.protocol import encode
from temporal_threads.locks.recovery.rebuild import TableRebuilder
from temporal_threads.locks.table import custody, reports, sizes
from temporal_threads.locks.table import table as table_module
from temporal_threads.locks.table.policies.permits import PermitPolicy
from temporal_threads.locks.table.policy import NextGrant
from temporal_threads.locks.table.table import Table
from temporal_threads.proto.locks_pb2 import (
    Custody,
    Loan,
    Member,
    Notice,
    Release,
    Report,
    Request,
    Revoke,
    Ticket,
)
from tests.locks.simulated_lock import CONFIG, RUN_ID, SimulatedLock, member, signal_of
from tests.locks.table_machine import CarryMachine, LockMachine

SCHEDULES = int(os.environ.get("LOCK_SCHEDULES", "100"))
SEEDED = settings(
    derandomize=True,
    max_examples=SCHEDULES,
    stateful_step_count=40,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [LockMachine, CarryMachine])
def test_every_schedule_keeps_exclusion_order_rising_tokens_and_progress(machine):
    run_state_machine_as_test(machine, settings=SEEDED)


def no_grace(right):
    def end_lease(table, ticket, now, reason=None):
        ticket.request.grace_ms = 0
        right(table, ticket, now, reason)

    return end_lease


def last_in_first_out(right):
    def next_grant(policy):
        return right(policy) and NextGrant(next(reversed(policy._table.waiters.values())))

    return next_grant


def tokens_repeat(right):
    def remove(table, key):
        if key in table.holders and len(table.holders) == 1:
            table.next_token = table.holders[key].token
        right(table, key)

    return remove


def forgets_reports(right):
    return lambda rebuilder, message, at: (
        isinstance(message, Report) or right(rebuilder, message, at)
    )


def forgets_custody(right):
    return lambda rebuilder, message, at: (
        isinstance(message, Custody) or right(rebuilder, message, at)
    )


def last_to_arrive_counts(right):
    return lambda holder, message: holder.custody.CopyFrom(message)


def always(right):
    return lambda *args: True


def first_run_only(right):
    return lambda notice: notice.run_id


def first_version(right):
    return lambda *args: 1


def ignored(right):
    return lambda *args: None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "bug", "finding"),
    [
        (Table, "end_lease", no_grace, "exclusion"),
        (PermitPolicy, "next_grant", last_in_first_out, "order"),
        (Table, "remove", tokens_repeat, "tokens"),
        (Table, "holder_closed", ignored, "progress"),
        (TableRebuilder, "_grant_sent", ignored, "exclusion"),
        (Table, "_report", ignored, "exclusion"),
        (TableRebuilder, "received", forgets_reports, "exclusion"),
        (reports, "end_standing", ignored, "progress"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_state_machine_finds_a_planted_bug(monkeypatch, owner, method, bug, finding):
    assert_finds(LockMachine, monkeypatch, owner, method, bug, finding)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "bug", "finding"),
    [
        (TableRebuilder, "received", forgets_custody, "exclusion"),
        (custody, "note", last_to_arrive_counts, "exclusion"),
        (custody, "is_current", always, "exclusion"),
        (custody, "is_current", ignored, "progress"),
        (custody, "is_unclaimed", ignored, "custody"),
        (custody, "addressee", first_run_only, "custody"),
        (table_module, "version_of_state", first_version, "version"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_state_machine_finds_a_planted_bug_in_carrying(
    monkeypatch, owner, method, bug, finding
):
    assert_finds(CarryMachine, monkeypatch, owner, method, bug, finding)


def assert_finds(machine, monkeypatch, owner, method, bug, finding):
    monkeypatch.setattr(owner, method, bug(getattr(owner, method)))
    monkeypatch.setattr(Table, "check", lambda table: None)
    until_found = settings(SEEDED, max_examples=5_000, phases=[Phase.generate])
    with pytest.raises(AssertionError, match=f"^{finding}:"):
        run_state_machine_as_test(machine, settings=until_found)


def ask(name, **terms):
    return Request(version=1, id=str(name).zfill(32), run_id=RUN_ID, **terms)


def release(name):
    return Release(id=str(name).zfill(32), run_id=RUN_ID, outcome=Notice.RELEASED)


def holders(lock):
    return [ticket.request.id.lstrip("0") for ticket in lock.table.holders.values()]


def test_a_successor_honours_a_grant_that_followed_a_refusal_of_the_same_request():
    lock = SimulatedLock()
    lock.task(ask("a"))
    attempt = ask("b", only_if_free=True)
    sent = lock.task(attempt, release("a"), attempt)
    assert [notice.kind for notice in sent] == [Notice.BUSY, Notice.GRANTED]
    lock.terminate()
    lock.task(ask("c"))
    assert holders(lock) == ["b"]


def test_a_successor_goes_by_the_permits_of_the_holders_that_stand():
    lock = SimulatedLock()
    [grant] = lock.task(ask("closed", permits=3, grace_ms=60_000))
    lock.table.grant_undeliverable(grant.token, lock.now)
    lock.task(ask("b", permits=1))
    lock.terminate()
    lock.task(ask("c", permits=3))
    assert holders(lock) == ["b"]


def test_a_successor_sends_a_go_caller_the_grant_that_it_was_never_sent():
    lock = SimulatedLock()
    lock.task(None, hold_notices=True)
    lock.roll_over()
    lock.terminate()
    assert [notice.kind for notice in lock.task()] == [Notice.GRANTED]
    lock.terminate()
    assert lock.task() == []


def assert_can_be_carried(lock):
    queue = list(lock.table.waiters)
    assert lock.roll_over() < Limits().payload_bytes
    assert lock.terminate() < Limits().payload_bytes
    assert list(lock.table.waiters) == queue


def fill(lock, sender, request):
    """Ask until the lock refuses."""
    for number in range(2 * CONFIG.max_waiters):
        lock.receive(*signal_of(request(number), sender))
        lock.read()
        if lock.table.unsent and lock.table.unsent[-1].kind == Notice.QUEUE_FULL:
            return lock.task()
    raise AssertionError("no request was refused")


def test_five_thousand_wait_the_next_is_refused_and_all_are_carried_over():
    lock, terms = SimulatedLock(), {"timeout_ms": 600_000, "grace_ms": 10_000}
    sent = fill(lock, "w" * 64, lambda number: ask(number, **terms))
    assert [(n.kind, int(n.id)) for n in sent] == [(Notice.GRANTED, 0), (Notice.QUEUE_FULL, 5_001)]
    assert len(lock.table.waiters) == 5_000
    # Refusals pile up while the lock waits to roll over.
    for number in range(1_000):
        lock.receive(*signal_of(ask(f"late {number}"), "w" * 1_000))
    lock.task(hold_notices=True)
    assert lock.roll_over() < Limits().payload_bytes
    assert len(lock.table.waiters) == 5_000


LONGEST = {"timeout_ms": 3 * 10**12, "grace_ms": 3 * 10**12, "permits": 1_000}


@pytest.mark.parametrize(
    ("sender", "terms"),
    [
        ("\x01" * 1000, LONGEST),
        ('"\\' * 500, {"labels": {"\U0001f512" * 100: "\n" * 500}}),
    ],
    ids=["control characters", "quotes and emoji"],
)
def test_a_table_full_of_large_requests_fits_a_payload(sender, terms):
    lock = SimulatedLock()
    fill(lock, sender, lambda number: ask(number, **terms))
    lock.task(Revoke(reason="r" * 4_000), hold_notices=True)
    assert_can_be_carried(lock)


texts = st.text(max_size=8)
labels = st.dictionaries(texts, texts, max_size=3)
numbers = st.sampled_from([0, 1, 2**32 - 1])
requests = st.builds(
    Request,
    **dict.fromkeys(["id", "run_id", "holder"], texts),
    **dict.fromkeys(["version", "timeout_ms", "grace_ms", "permits"], numbers),
    only_if_free=st.booleans(),
    loan=st.booleans(),
    carry=st.booleans(),
    labels=labels,
)


@settings(SEEDED, max_examples=100)
@given(texts, requests, st.builds(Member, name=texts, labels=labels, mutex_id=texts))
def test_sizes_are_never_underestimated(sender, request, entry):
    def size(message):
        return len(encode(message).payload.data) + len(",")

    late = 10**13 - 1
    ticket = Ticket(workflow_id=sender, request=request, place=late, asked_ms=late)
    assert size(ticket) <= sizes.of_ticket(ticket)
    times = dict.fromkeys(["granted_ms", "deadline_ms", "free_at_ms"], late)
    ticket.MergeFrom(Ticket(token=2**63, grants_sent=2**32 - 1, **times))
    custody.note(ticket, Custody(number=2**64 - 1, run_id=RUN_ID, stage=Custody.HANDED_OVER))
    assert size(ticket) <= sizes.of_ticket(ticket) + sizes.GRANT_BYTES
    ticket.member = entry.name
    loan = Loan(member=entry.name, mutex_id=entry.mutex_id, id="i" * 34, ends_ms=late)
    loan.queued = loan.recalled = loan.contended = loan.sent = True
    assert size(ticket) + size(entry) + size(loan) <= sizes.of_ticket(ticket) + sizes.of_member(
        entry
    )


def test_a_full_pool_fits_a_payload_once_its_members_are_granted():
    lock, linux = SimulatedLock(pool=True), {"os": "linux"}
    names = [str(number).zfill(1_000) for number in range(250)]
    lock.task(*(member(name, labels={"os": "other"}) for name in names))
    fill(lock, "w" * 1_000, lambda number: ask(number, labels=linux))
    lock.task(*(release(number) for number in range(5)))
    lock.task(*(member(name, labels=linux) for name in names), hold_notices=True)
    assert lock.roll_over() < Limits().payload_bytes
    granted = {notice.member for notice in lock.task() if notice.kind == Notice.GRANTED}
    assert granted == set(names)
    assert_can_be_carried(lock)


def test_a_pool_that_is_full_of_members_serves_requests_and_keeps_all_through_recovery():
    lock = SimulatedLock(pool=True)
    lock.task(*(member(f"bot-{number}") for number in range(5_000)))
    members = set(lock.table.policy.members.by_name)
    assert 3_000 < len(members) < 5_000
    lock.task(*(ask(number) for number in range(100)))
    lock.task(*(ask(number, labels={"os": "none"}) for number in range(100, 150)))
    assert (len(lock.table.holders), len(lock.table.waiters)) == (100, 50)
    refusal = lock.task(*(ask(n, labels={"os": "none"}) for n in range(150, 1_000)))[-1]
    assert refusal.kind == Notice.QUEUE_FULL
    assert f"100 holders and {len(members):,} members" in refusal.reason
    tickets = list(lock.table.holders), list(lock.table.waiters)
    for hand_over in (lock.terminate, lock.roll_over):
        assert hand_over() < Limits().payload_bytes
        assert set(lock.table.policy.members.by_name) >= members
        assert (list(lock.table.holders), list(lock.table.waiters)) == tickets


def test_a_successor_does_not_take_the_members_that_a_full_pool_refused():
    lock = SimulatedLock(pool=True)
    lock.task(*(member(str(number).zfill(1_000)) for number in range(2_500)))
    members = list(lock.table.policy.members.by_name)
    assert lock.terminate() < Limits().payload_bytes
    assert list(lock.table.policy.members.by_name) == members


@contextmanager
def counting_lines():
    """Count the lines of Python code that the block runs."""
    counted, before = [0], sys.gettrace()

    def trace(frame, event, argument):
        counted[0] += 1
        return trace

    sys.settrace(trace)
    try:
        yield counted
    finally:
        sys.settrace(before)


@pytest.mark.parametrize("kind", ["mutex", "semaphore", "pool", "pool with unmatched waiters"])
def test_a_step_costs_the_same_however_many_wait(kind):
    terms = {"permits": 3} if kind == "semaphore" else {"labels": {"os": "linux"}}

    def cost(waiters):
        lock = SimulatedLock(pool="pool" in kind)
        # A free member that nobody wants must not be offered to everybody at each step.
        lock.task(member("m", labels={"os": "linux"}), member("spare"))
        lock.task(ask("holder", **terms))
        others = {"labels": {"os": "mac"}} if "unmatched" in kind else terms
        lock.task(*(ask(number, **others) for number in range(waiters)))
        steps = [ask("x", **terms), ask("x", **terms), ask("try", only_if_free=True, **terms)]
        steps += [ask("back", **terms), release(10), release("holder")]
        for step in [*steps, release("back")]:
            lock.receive(*signal_of(step))
        with counting_lines() as counted:
            assert Notice.GRANTED in [notice.kind for notice in lock.task()]
            assert not lock.table.has_go_callers
        return counted[0]

    assert cost(1_000) == cost(20)


def test_a_request_behind_its_like_does_not_look_at_the_members():
    def cost(members):
        lock = SimulatedLock(pool=True)
        lock.task(*(member(str(n), labels={"os": "linux"}) for n in range(members)))
        lock.task(ask("first", labels={"os": "mac"}))
        lock.receive(*signal_of(ask("second", labels={"os": "mac"})))
        with counting_lines() as counted:
            assert not lock.task()
        return counted[0]

    assert cost(200) == cost(2)
