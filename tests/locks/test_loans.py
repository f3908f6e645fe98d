"""Pools and the mutexes that they borrow, with no server."""

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from temporal_threads.locks import protocol
from temporal_threads.locks.recovery.rebuild import TableRebuilder
from temporal_threads.locks.table.loans import Loans
from temporal_threads.locks.table.policies.pool import PoolPolicy
from temporal_threads.locks.table.table import Table
from temporal_threads.proto.locks_pb2 import Member, Notice, Recall, Release, Request
from tests.locks.loan_machine import LoanMachine
from tests.locks.simulated_lock import (
    CONFIG,
    SimulatedLock,
    member,
    mutex_messages_in,
    notices_in,
    signal_of,
)
from tests.locks.test_table import SCHEDULES, SEEDED, ask, counting_lines, holders, ignored, release


@pytest.mark.slow
def test_every_schedule_keeps_exclusion_rising_tokens_and_progress():
    run_state_machine_as_test(LoanMachine, settings=settings(SEEDED, max_examples=3 * SCHEDULES))


def returns_a_held_member(right):
    def _return_if_due(policy, loan, is_asked_for=False):
        if loan.ends_ms and loan.recalled:
            policy._mark_not_free(loan.member)
            policy.loans.give_back(loan)

    return _return_if_due


def keeps_its_tokens_to_itself(right):
    return lambda loans, next_token, only_returns: right(loans, 0, only_returns=only_returns)


def a_loan_ends_like_a_lease(right):
    return lambda table, token: [t for t in table.holders.values() if token in (None, t.token)]


def forgets_its_loans(right):
    def state(rebuilder, closed_at):
        found = right(rebuilder, closed_at)
        del found.loans[:]
        return found

    return state


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "bug", "finding"),
    [
        (PoolPolicy, "_return_if_due", returns_a_held_member, "exclusion"),
        (Table, "leases", a_loan_ends_like_a_lease, "exclusion|tokens"),
        (TableRebuilder, "state", forgets_its_loans, "exclusion"),
        (Loans, "take_message", keeps_its_tokens_to_itself, "tokens"),
        (Loans, "decline", ignored, "progress"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_state_machine_finds_a_planted_bug(monkeypatch, owner, method, bug, finding):
    monkeypatch.setattr(owner, method, bug(getattr(owner, method)))
    until_found = settings(SEEDED, max_examples=5_000, phases=[Phase.generate])
    with pytest.raises(AssertionError, match=f"^({finding}):"):
        run_state_machine_as_test(LoanMachine, settings=until_found)


def sent_to_mutexes(pool, *messages):
    """Have the pool read ``messages`` and take a step. Give what it sends to which members."""
    for message in messages:
        pool.receive(*signal_of(message))
        pool.read()
    effects = pool.step()
    pool.acknowledge(notices_in(effects))
    return [(sent.member, type(sent.message)) for sent in mutex_messages_in(effects)]


def pool_of(*names):
    pool = SimulatedLock(pool=True, lock_id="pool:n:p")
    pool.task(*map(member, names))
    return pool


def test_a_hand_off_within_a_loans_term_tells_the_mutex_nothing():
    pool = pool_of("m")
    pool.task(ask("a"), ask("b"), ask("c"))
    pool.now += CONFIG.loan_term_ms - 1
    assert sent_to_mutexes(pool, release("a")) == []
    assert holders(pool) == ["b"]
    pool.now += 1
    assert sent_to_mutexes(pool) == []
    assert sent_to_mutexes(pool, release("b")) == [("m", Release), ("m", Request)]
    assert holders(pool) == []


def test_a_pool_borrows_no_more_members_than_it_has_requests():
    pool = pool_of(*"abcdef")
    assert sent_to_mutexes(pool, ask(1), ask(2)) == [("a", Request), ("b", Request)]
    assert sent_to_mutexes(pool) == []


def test_an_unused_loan_goes_back_at_the_end_of_its_term():
    pool = pool_of("m")
    pool.task(ask("a"))
    pool.task(release("a"))
    assert pool.table.next_due() == pool.now + CONFIG.loan_term_ms
    pool.now += CONFIG.loan_term_ms
    assert sent_to_mutexes(pool) == [("m", Release)]


def test_a_waiters_repeat_repeats_the_pools_request():
    pool = pool_of("m")
    assert sent_to_mutexes(pool, ask("a")) == sent_to_mutexes(pool, ask("a")) == [("m", Request)]


def test_a_new_run_sends_only_the_requests_that_the_last_did_not():
    pool = pool_of("a", "b")
    assert sent_to_mutexes(pool, ask(1)) == [("a", Request)]
    pool.receive(*signal_of(ask(2)))
    pool.read()
    pool.roll_over()
    assert sent_to_mutexes(pool) == [("b", Request)]
    pool.terminate()
    assert sent_to_mutexes(pool) == [("a", Request), ("b", Request)]


def test_a_release_that_a_run_may_not_send_is_sent_by_the_next():
    pool = pool_of("m")
    pool.task(ask("a"))
    pool.now += CONFIG.loan_term_ms
    pool.receive(*signal_of(release("a")))
    pool.read()
    pool.reset()
    pool.roll_over()
    assert sent_to_mutexes(pool) == [("m", Release)]


def test_a_pool_watches_its_holder_for_a_waiter_at_the_mutex_and_so_does_its_successor():
    pool = pool_of("m")
    pool.task(ask("a"))
    pool.now += CONFIG.loan_term_ms
    pool.task()
    assert not pool.table.needs_probes
    [loan] = pool.table.policy.loans.by_id.values()
    pool.task(Recall(lock_id=loan.mutex_id, id=loan.id, contended=True))
    pool.table.probe_started()
    assert pool.table.needs_probes
    pool.terminate()
    assert pool.table.needs_probes


@pytest.mark.parametrize("prefix", ["bot", "no such bot"])
def test_requests_for_one_member_each_do_not_cost_members_times_requests(prefix):
    def cost(size):
        pool, numbers = SimulatedLock(pool=True), range(size)
        pool.task(*(member(str(n), labels={"arch": "arm", "host": f"bot {n}"}) for n in numbers))
        requests = [ask(n, labels={"arch": "arm", "host": f"{prefix} {n}"}) for n in numbers]
        with counting_lines() as counted:
            sent_to_mutexes(pool, *requests)
            pool.roll_over()
            for loan in pool.table.policy.loans.unanswered:
                pool.receive(
                    *signal_of(Notice(kind=Notice.BUSY, lock_id=loan.mutex_id, id=loan.id))
                )
                pool.read()
            sent_to_mutexes(pool, release(0))
            pool.now += CONFIG.loan_term_ms
            sent_to_mutexes(pool, *map(release, numbers))
        return counted[0]

    assert cost(400) < 4.2 * cost(100)


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (Member(name="m"), "mutex_id"),
        (Member(name="m", mutex_id="pool:n:p"), "mutex_id"),
        (Member(name="m", mutex_id="mutex:" + "n" * 1_000), "mutex_id"),
        (Recall(id="i"), "lock_id"),
        (Notice(kind=Notice.GRANTED, id="i", lock_id="mutex:n:m", token=2**64 - 1), "too high"),
        (Release(id="i", next_token=2**64 - 1), "too high"),
        (Request(id="i", loan=True, timeout_ms=1), "a loan"),
    ],
)
def test_a_message_that_could_block_a_lock_or_end_a_loan_is_malformed(message, complaint):
    with pytest.raises(ValueError, match=complaint):
        protocol.read_signal(*signal_of(message), 1)
