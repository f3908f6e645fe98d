"""A rate limit's policy, bucket and recovery, with no server."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from temporal_threads.locks.protocol import LAB_VERSION, NewerProtocolError, payloads, read_start
from temporal_threads.locks.recovery.rebuild import TableRebuilder
from temporal_threads.locks.table.bucket import LATE_MS, TokenBucket
from temporal_threads.locks.table.policies.rate import RatePolicy
from temporal_threads.proto.locks_pb2 import Bucket, Notice, Rate, Release, Request
from tests.locks.rate_machine import RateMachine, SimulatedRateLimit
from tests.locks.rate_windows import worst_excess
from tests.locks.simulated_lock import CONFIG, RUN_ID, notices_in, signal_of
from tests.locks.test_table import SEEDED


@pytest.mark.slow
def test_every_schedule_keeps_the_rate_the_order_and_progress():
    run_state_machine_as_test(RateMachine, settings=SEEDED)


def one_token_too_soon(right):
    return lambda bucket, count: right(bucket, count - 1)


def gives_back_too_much(right):
    def give_back(bucket, receipt):
        receipt.full_at_ns = 2**63
        right(bucket, receipt)

    return give_back


def forgets_the_bucket(right):
    def saved(bucket):
        state = right(bucket)
        state.full_at_ns = 0
        return state

    return saved


def successor_starts_full(right):
    def adopt(bucket, terms):
        right(bucket, terms)
        bucket._full_at_ns = 0

    return adopt


def forgets_receipts(right):
    def admitted(policy, ticket, now):
        if ticket.request.run_id:
            policy.bucket._receipts.clear()
            policy.bucket._uncollected.clear()
        right(policy, ticket, now)

    return admitted


def small_takes_pass(_):
    def first(policy):
        able = filter(policy._can_take_its_turn, policy._queue)
        return min(able, key=lambda waiter: waiter.request.count, default=None)

    return first


def does_not_wait(right):
    def answer(policy, ticket):
        notice = right(policy, ticket)
        notice.wait_ms *= notice.kind != Notice.GRANTED
        return notice

    return answer


def refuses_a_waiter(right):
    def admitted(policy, ticket, now):
        right(policy, ticket, now)
        if len(policy._table.waiters) > 2:
            policy._table.refuse(ticket, Notice.QUEUE_FULL)

    return admitted


def takes_any_terms(_):
    return lambda policy, ticket: None


def sets_no_timer(right):
    return lambda policy: None if policy._table.waiters else right(policy)


def polls(right):
    return lambda policy: right(policy) and min(right(policy), policy.bucket.now + 100)


def counts_a_lost_grant(right):
    def sent(rebuilder, workflow_id, signal, args, at):
        right(rebuilder, workflow_id, signal, args, at)
        rebuilder.settled(signal, args)

    return sent


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "bug", "check"),
    [
        (TokenBucket, "ready_at", one_token_too_soon, "window|empty"),
        (TokenBucket, "saved", forgets_the_bucket, "window|empty"),
        (TokenBucket, "adopt", successor_starts_full, "empty"),
        (RatePolicy, "admitted", forgets_receipts, "once"),
        (RatePolicy, "_first", small_takes_pass, "order"),
        (RatePolicy, "answer", does_not_wait, "early"),
        (RatePolicy, "admitted", refuses_a_waiter, "refusal"),
        (RatePolicy, "conflict", takes_any_terms, "terms"),
        (RatePolicy, "next_due", sets_no_timer, "progress"),
        (RatePolicy, "next_due", polls, "free waiting"),
        (TableRebuilder, "sent", counts_a_lost_grant, "progress"),
    ],
)
def test_the_machine_finds_a_planted_bug(monkeypatch, owner, name, bug, check):
    monkeypatch.setattr(owner, name, bug(getattr(owner, name)))
    hunt = settings(SEEDED, max_examples=2_000, phases=[Phase.generate])
    with pytest.raises(AssertionError, match=f"^({check})"):
        run_state_machine_as_test(RateMachine, settings=hunt)


@settings(SEEDED, max_examples=300, phases=[Phase.generate])
@given(st.randoms(use_true_random=True))
def check_giving_back(random):
    """Take tokens and give any of them back, at any later time."""
    bucket, kept = TokenBucket(Bucket(), max_receipts=100), {}
    bucket.advance(10**12)
    bucket.adopt(Rate(rate=1, per_seconds=1, burst=6))
    for number in range(40):
        bucket.advance(bucket.now + random.choice([0, 0, 0, 400, 1_000, 3_000]))
        count, key = random.randint(1, 4), (str(number), "")
        if bucket.ready_at(count) <= bucket.now + 1_000:
            kept[key] = bucket.ready_at(count), count
            bucket.take(key, count, uncollected=False)
        while kept and random.random() < 0.3:
            kept.pop(key := random.choice(list(kept)[-4:]))
            bucket.give_back(key)
        assert worst_excess(kept.values(), rate=1, burst=6) <= 0, "window"


def test_tokens_that_are_given_back_overfill_no_window(monkeypatch):
    check_giving_back()
    monkeypatch.setattr(TokenBucket, "_give_back", gives_back_too_much(TokenBucket._give_back))
    with pytest.raises(AssertionError, match=r"^window"):
        check_giving_back()


@pytest.mark.parametrize(
    ("grants", "excess"),
    [
        ([(0, 2), (1000, 1), (3000, 2)], 0),
        ([(0, 1), (0, 1), (0, 1)], 1),
        ([(0, 1), (60_000, 2), (60_500, 1)], 0.5),
    ],
)
def test_the_window_check_judges_a_record(grants, excess):
    assert worst_excess(grants, rate=1, burst=2) == excess


def take(id, count=1, *, run_id="", rate=1, burst=10, **fields):
    terms = Rate(rate=rate, per_seconds=1, burst=burst)
    return Request(version=LAB_VERSION, id=id, run_id=run_id, count=count, rate=terms, **fields)


@pytest.fixture
def lock():
    """A rate limit of one token a second, whose ten tokens have just been taken."""
    lock = SimulatedRateLimit()
    assert lock.update(take("all", 10)).kind == Notice.GRANTED
    return lock


def available(lock):
    lock.step()
    return lock.table.policy.bucket.available()


def grant_to_workflow(lock, count):
    lock.receive(*signal_of(take("w", count, run_id=RUN_ID)))
    lock.read()
    lock.now += count * 1000
    (grant,) = notices_in(lock.step())
    return grant


def test_a_closed_workflow_costs_no_tokens(lock):
    lock.settle(grant_to_workflow(lock, 6), arrived=False)
    assert available(lock) == 6


def test_tokens_are_not_given_back_if_an_earlier_copy_of_the_grant_arrived(lock):
    lock.settle(grant_to_workflow(lock, 6), arrived=True)
    lock.receive(*signal_of(take("w", 6, run_id=RUN_ID)))
    lock.read()
    lock.settle(notices_in(lock.step())[0], arrived=False)
    assert available(lock) == 0


def test_a_withdrawal_that_crosses_its_grant_costs_no_tokens(lock):
    lock.settle(grant_to_workflow(lock, 6), arrived=True)
    lock.task(Release(id="w", run_id=RUN_ID, unused=True))
    assert available(lock) == 6


@pytest.mark.parametrize("count", [2, 9], ids=["granted ahead", "overdue before its turn"])
def test_a_process_that_has_died_costs_no_tokens(lock, count):
    began = lock.now
    assert lock.update(take("dead", count)).kind == Notice.WAITING
    for lock.now in range(began, began + 5_001, 500):
        lock.step()
    assert available(lock) == 5
    assert lock.update(take("next", 5, only_if_free=True)).kind == Notice.GRANTED
    lock.now += LATE_MS + CONFIG.idle_ms
    lock.step()
    assert not lock.table.waiters


def test_a_process_that_waits_for_a_year_asks_some_twenty_times():
    lock, yearly = SimulatedRateLimit(), {"rate": 1 / (365 * 86_400), "burst": 1}
    lock.update(take("first", **yearly))
    asked = 0
    while (answer := lock.update(take("second", **yearly))).kind == Notice.WAITING:
        lock.now, asked = lock.now + answer.wait_ms, asked + 1
    assert asked < 30


def test_late_timers_cost_a_process_nothing():
    """No step is taken here but for an update."""
    lock = SimulatedRateLimit()
    began = lock.now
    for number in range(101):
        lock.now += lock.update(take(str(number), rate=100, burst=1)).wait_ms
    assert lock.now - began == 1000


def test_a_waiter_rises_in_priority_as_it_waits():
    lock, slow = SimulatedRateLimit(), {"rate": 1 / 3600, "burst": 5, "run_id": RUN_ID}
    lock.task(take("first", 5, **slow), take("old", 1, priority=4, **slow))
    lock.now += 1
    lock.task(take("large", 5, **slow))
    began = lock.now
    while not (granted := lock.task()):
        lock.now = lock.timer_at
    assert [notice.id for notice in granted] == ["old"]
    assert lock.now - began <= 3_600_000


def test_a_full_table_fits_one_payload():
    lock, terms = SimulatedRateLimit(), {"rate": 1 / 3, "burst": 10**9}
    for number in range(2_000):
        lock.update(take(f"granted-{number}", 500_000, **terms))
    number = 0
    while lock.update(take(str(number), 10**9, holder="h" * 255, **terms)).kind == Notice.WAITING:
        number += 1
    assert number > 2_000
    assert lock.roll_over() < 2 * 1024 * 1024


def test_an_older_host_cannot_read_the_state_of_an_unused_rate_limit(monkeypatch):
    lock = SimulatedRateLimit()
    lock.roll_over()
    monkeypatch.setattr(payloads, "NEWEST_VERSION", LAB_VERSION - 1)
    with pytest.raises(NewerProtocolError):
        read_start(lock._history[0].workflow_execution_started_event_attributes.input.payloads)
