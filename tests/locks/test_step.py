"""The effects of a lock's step, and their order, with no server."""

import pytest

from temporal_threads.locks.table.effects import (
    CloseLock,
    ProbeHolders,
    PublishValidity,
    RecallLoan,
    RollOver,
    SendNotices,
    SetTimer,
    SignalMutexes,
    StartMutexes,
)
from temporal_threads.locks.table.step import HistoryUse
from temporal_threads.proto.locks_pb2 import HolderClosed, Release, Request, Revoke
from tests.locks.simulated_lock import (
    CONFIG,
    EMPTY_HISTORY,
    FULL_HISTORY,
    RUN_ID,
    SimulatedLock,
    member,
    mutex_messages_in,
    notices_in,
    signal_of,
)
from tests.locks.test_table import ask, holders


def step(lock, *messages, history=EMPTY_HISTORY):
    """Take a step whose signals and local activity stay in flight until the test reports them."""
    for message in messages:
        lock.receive(*signal_of(message))
        lock.read()
    return lock.machine.step(lock.now, history)


def kinds(effects):
    return [type(effect) for effect in effects]


def test_the_effects_come_in_the_order_that_histories_have():
    pool = SimulatedLock(pool=True)
    [grant, _] = pool.task(*map(member, "abc"), ask(1, grace_ms=60_000), ask(2))
    pool.now += CONFIG.quiet_probe_ms
    effects = step(pool, Revoke(token=grant.token), ask(3))
    assert kinds(effects) == [PublishValidity, SignalMutexes, SendNotices, ProbeHolders, SetTimer]


def test_a_lock_closes_once_it_has_been_idle_and_a_malformed_signal_puts_that_off():
    lock = SimulatedLock()
    assert step(lock)[-1] == SetTimer(lock.now + CONFIG.idle_ms)
    lock.now += CONFIG.idle_ms
    lock.machine.receive(None, lock.now)
    assert step(lock) == [SetTimer(lock.now + CONFIG.idle_ms)]
    lock.now += CONFIG.idle_ms
    assert step(lock) == [CloseLock()]


def test_notices_beyond_the_limit_in_flight_wait_for_an_acknowledgement():
    lock = SimulatedLock()
    sent = notices_in(step(lock, *(ask(number, permits=300) for number in range(300))))
    assert len(sent) == 200
    lock.acknowledge(sent[:7])
    assert len(notices_in(step(lock))) == 7


def test_a_rollover_waits_for_the_signals_in_flight_and_carries_the_unsent_ones():
    lock = SimulatedLock()
    sent = notices_in(step(lock, ask("a", permits=2)))
    assert step(lock, ask("b", permits=2), history=FULL_HISTORY) == []
    lock.acknowledge(sent)
    [rollover] = step(lock, history=FULL_HISTORY)
    assert [notice.id for notice in rollover.state.unsent] == [ask("b").id]


@pytest.mark.parametrize(
    ("caller", "share", "rolls_over"),
    [(ask("a"), 0.49, False), (ask("a"), 0.5, True), (None, 0.79, False), (None, 0.8, True)],
)
def test_a_go_caller_puts_off_the_rollover(caller, share, rolls_over):
    lock = SimulatedLock()
    lock.task(caller)
    effects = step(lock, history=HistoryUse(share, continue_as_new_suggested=False))
    assert (RollOver in kinds(effects)) == rolls_over


def test_a_mutex_that_a_command_cannot_reach_is_started_by_one_activity_at_a_time():
    pool = SimulatedLock(pool=True)
    first, second = mutex_messages_in(step(pool, member("a"), member("b"), ask(1), ask(2)))
    pool.machine.mutex_message_sent(first, arrived=False)
    assert step(pool) == [StartMutexes([first])]
    pool.machine.mutex_message_sent(second, arrived=False)
    assert step(pool) == []
    pool.machine.activity_finished(pool.now)
    assert step(pool) == [StartMutexes([second])]


def test_a_loan_is_recalled_at_once_and_then_at_intervals_that_double_up_to_an_hour():
    mutex = SimulatedLock()
    mutex.task(Request(id="loan", loan=True))
    assert kinds(step(mutex, ask("a"))) == [RecallLoan]
    intervals = []
    for _ in range(13):
        mutex.machine.activity_finished(mutex.now)
        [timer] = step(mutex)
        intervals.append(timer.at_ms - mutex.now)
        mutex.now = timer.at_ms
        assert kinds(step(mutex)) == [RecallLoan]
    assert intervals == [3_500, *(3_500 * 2**n for n in range(11)), 3_600_000]


def test_a_lock_has_its_host_watch_the_holder_only_while_somebody_waits():
    lock = SimulatedLock()
    lock.task(ask("a"))
    assert lock.machine.watched == []
    lock.task(ask("b"))
    [ticket] = lock.machine.watched
    assert (ticket.request.id, lock.timer_at) == (ask("a").id, lock.now + CONFIG.quiet_probe_ms)
    lock.task(HolderClosed(tokens=[ticket.token + 1]))
    assert holders(lock) == ["a"]
    lock.task(HolderClosed(tokens=[ticket.token]))
    assert (holders(lock), lock.machine.watched) == (["b"], [])


def test_a_closed_holder_is_found_even_if_no_host_reports_it():
    lock = SimulatedLock()
    lock.task(ask("a"), ask("b"))
    lock.closed_workflows.add("w")
    lock.host_watches = False
    lock.now = lock.timer_at
    lock.task()
    lock.task()
    assert holders(lock) == ["b"]


@pytest.mark.parametrize("pool", [False, True])
def test_a_table_that_is_rolled_back_issues_no_token_twice(pool):
    def tokens_from(now):
        lock, tokens = SimulatedLock(pool=pool), []
        lock.task(member("r"), ask("first"))
        lock.now += now
        for name, next_name in [("first", "a"), ("a", "b"), ("b", "c")]:
            [grant] = lock.task(Release(id=ask(name).id, run_id=RUN_ID), ask(next_name))
            tokens.append(grant.token)
        return tokens

    assert max(tokens_from(now=1)) < min(tokens_from(now=1_100))
    assert max(tokens_from(now=5_000)) < min(tokens_from(now=5_001))


def test_a_run_that_was_reset_sends_nothing_and_keeps_the_recovered_holder():
    lock = SimulatedLock()
    lock.receive(*signal_of(ask("a")))
    lock.read()
    [grant] = notices_in(lock.step())
    lock.reset()
    assert kinds(step(lock)) == [PublishValidity]
    lock.machine.notice_sent(grant, lock.now, arrived=False)
    [rollover] = step(lock)
    assert holders(lock) == ["a"]
    assert grant.token in rollover.validity.deadlines_ms
