"""A Hypothesis state machine that drives a rate limit's real step, payloads and recovery.

Its callers are workflows and processes. What they were granted is checked by a model that knows
only what a caller can see.
"""

import sys
from dataclasses import dataclass
from itertools import combinations
from itertools import count as numbers

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from temporal_threads.locks import protocol
from temporal_threads.locks.protocol import LAB_VERSION
from temporal_threads.locks.protocol.rates import RESERVE_AHEAD_MS
from temporal_threads.locks.table.effects import CloseLock
from temporal_threads.proto.locks_pb2 import Bucket, Notice, Rate, Release, Request, State, Takes
from tests.locks.rate_windows import worst_excess
from tests.locks.simulated_lock import RUN_ID, SimulatedLock, notices_in, signal_of

TERMS = [
    {"rate": 1, "per": 1, "burst": 4},
    {"rate": 3, "per": 1, "burst": 4},
    {"rate": 0.7, "per": 2, "burst": 5},
]
PICK = st.integers(0, 7)


class SimulatedRateLimit(SimulatedLock):
    """A rate limit through all its runs. Unlike other simulated locks, it closes when idle."""

    def __init__(self):
        super().__init__(lock_id="rate:n:r")
        self.start_afresh()

    def start_afresh(self):
        self._start_from_recovery(State(version=LAB_VERSION, bucket=Bucket()))

    def update(self, message):
        """Act on a process's request or withdrawal. Give the answer to a request."""
        field = "requests" if isinstance(message, Request) else "withdrawals"
        withdrawals, tickets = protocol.read_takes(protocol.encode(Takes(**{field: [message]})))
        self.machine.receive([*withdrawals, *tickets][0], self.now)
        return self.table.policy.answer(tickets[0]) if tickets else None

    def settle(self, notice, *, arrived):
        """Report the outcome of a notice, in the history too."""
        sent = self._sendings.pop(id(notice))
        event = self._event().external_workflow_execution_signaled_event_attributes
        event.initiated_event_id = sent
        self.machine.notice_sent(notice, self.now, arrived=arrived)

    def reset(self):
        super().reset()
        self.table.raise_counters(next_token=self.now * 1000)
        # A real run goes on until it has heard what became of its signals.
        for _ in self._sendings:
            self.machine.notice_sent(Notice(), self.now, arrived=True)

    def _record_sending(self, target, message):
        super()._record_sending(target, message)
        self._history[-1].event_id = self._sendings[id(message)] = len(self._history)

    def _start_history(self, start):
        self._sendings = {}
        return super()._start_history(start)


@dataclass
class Caller:
    request: Request
    is_process: bool
    asked_at: int
    waits: bool = True
    is_closed: bool = False
    back_at: int = 0
    """When a waiting process asks again."""
    granted_at: int = 0
    """The time in the grant that it has heard of."""
    uses_at: int = 0
    """When it goes on with its tokens. Until then a process can still withdraw."""
    era: int = 0
    """How often the rate limit had lost its receipts when this caller was granted."""

    @property
    def priority(self):
        return self.request.priority or 3


class RateMachine(RuleBasedStateMachine):
    @initialize(terms=st.sampled_from(TERMS))
    def start(self, terms):
        self.terms, self.lock = terms, SimulatedRateLimit()
        self.callers, self.in_flight, self._ids = {}, [], numbers(1)
        self.era = self.stopped_at = 0
        self.is_disturbed = False
        """Whether a waiter has left or been late, after which a process may miss its turn."""
        self.has_terms = False

    # What callers do.

    @rule(
        is_process=st.booleans(),
        count=st.sampled_from([1, 1, 2, 4]),
        priority=st.sampled_from([0, 0, 0, 1, 5]),
        only_if_free=st.sampled_from([False, False, False, True]),
    )
    def ask(self, is_process, count, priority, only_if_free):
        request = self._request(is_process, count=count, priority=priority)
        request.only_if_free = only_if_free
        self.callers[request.id] = caller = Caller(request, is_process, self.lock.now)
        self.has_terms = True
        self._send(caller)

    @rule(is_process=st.booleans(), count=st.sampled_from([1, 4]))
    def ask_in_a_crowd(self, is_process, count):
        for each in (count, 1, 1):
            self.ask(is_process, each, 0, False)

    @precondition(lambda self: self.has_terms and self._is_short_of_tokens())
    @rule()
    def ask_on_other_terms(self):
        request = self._request(True)
        request.rate.burst += 1
        assert self.lock.update(request).kind == Notice.PERMITS_DIFFER, "terms"

    @precondition(lambda self: self.callers)
    @rule(pick=PICK)
    def repeat(self, pick):
        caller = _one_of(self.callers.values(), pick)
        is_recent = caller.era == self.era and self.lock.now < caller.granted_at + 60_000
        if not caller.is_closed and (caller.waits or (caller.granted_at and is_recent)):
            self._send(caller)

    @precondition(lambda self: self._undecided())
    @rule(pick=PICK)
    def withdraw(self, pick):
        caller = _one_of(self._undecided(), pick)
        caller.waits, caller.granted_at, self.is_disturbed = False, 0, True
        release = Release(id=caller.request.id, run_id=caller.request.run_id, unused=True)
        if caller.is_process:
            self.lock.update(release)
        else:
            self._signal(release)
        self._step()

    @precondition(lambda self: self._waiting())
    @rule(pick=PICK)
    def die(self, pick):
        caller = _one_of(self._waiting(), pick)
        caller.waits, caller.is_closed, self.is_disturbed = False, True, True

    # What the server and the clock do.

    @precondition(lambda self: self.in_flight)
    @rule()
    def deliver(self):
        while self.in_flight:
            notice = self.in_flight.pop(0)
            caller = self.callers[notice.id]
            self.lock.settle(notice, arrived=not caller.is_closed)
            if not caller.is_closed:
                self._hear(caller, notice)
            self._step()

    @rule(ms=st.sampled_from([1, 300, 1_000, 2_500, 40_000]), delivers=st.booleans())
    def wait(self, ms, delivers):
        """Let time pass, with every timer and every process on time."""
        until = self.lock.now + ms
        while (at := self._next_event()) is not None and at <= until:
            self._run_event(at)
            if delivers:
                self.deliver()
        self.lock.now = until

    @rule(ms=st.sampled_from([700, 3_000, 40_000]))
    def stall(self, ms):
        self.lock.now += ms
        self.is_disturbed = True
        self._step()

    @rule()
    def roll_over(self):
        self.deliver()
        self.lock.roll_over()
        self._step()

    @rule(by_reset=st.booleans())
    def stop(self, by_reset):
        """The signals in flight never arrive."""
        self.in_flight.clear()
        self.era, self.has_terms = self.era + 1, False
        if by_reset:
            self.lock.reset()
            self.lock.roll_over()
        else:
            self.lock.terminate()
        self.stopped_at, self.is_disturbed = self.lock.now, True
        for caller in self._waiting():
            # One that will not queue may have lost its refusal, and then gives up.
            caller.waits = not caller.request.only_if_free
        self._step()

    # The checks.

    @invariant()
    def no_window_has_too_many_tokens(self):
        assert worst_excess(self._grants(), **self.terms) <= 0, "window"

    @invariant()
    def a_successor_starts_empty(self):
        since = [(c.granted_at, c.request.count) for c in self._granted() if c.era == self.era]
        drained = (self.stopped_at, self.terms["burst"])
        assert worst_excess([drained, *since], **self.terms) <= 0, "empty"

    @invariant()
    def nobody_is_passed(self):
        for earlier, later in combinations(self._granted(), 2):
            first, second = sorted((earlier, later), key=lambda caller: caller.priority)
            # A more urgent request passes only those that have not been granted ahead of time.
            ahead_ms = RESERVE_AHEAD_MS if second.is_process else 0
            was_there = first is earlier or first.asked_at < second.granted_at - ahead_ms
            # A grant that was lost with its run is made again later.
            if (
                was_there
                and first.era <= second.era
                and not (first.is_process and self.is_disturbed)
            ):
                assert first.granted_at <= second.granted_at, "order"

    def teardown(self):
        """With no more faults and no repeats, every caller is answered and the lock closes."""
        if not hasattr(self, "lock") or sys.exception():
            return
        self.ask(False, 1, 0, False)
        era, timers = None, 0
        while era != self.era or self._waiting():
            self.deliver()
            at = self._next_event()
            assert at is not None, "progress"
            timers += at == self.lock.timer_at
            assert timers <= 4 * len(self.callers) + 4, "free waiting"
            before = self.era
            self._run_event(at)
            era = self.era if self.era != before else era
        self.no_window_has_too_many_tokens()
        self.nobody_is_passed()

    # Helpers.

    def _request(self, is_process, **fields):
        terms = self.terms
        return Request(
            version=LAB_VERSION,
            id=str(next(self._ids)),
            run_id="" if is_process else RUN_ID,
            rate=Rate(rate=terms["rate"], per_seconds=terms["per"], burst=terms["burst"]),
            **fields,
        )

    def _waiting(self):
        return [caller for caller in self.callers.values() if caller.waits]

    def _granted(self):
        return [caller for caller in self.callers.values() if caller.granted_at]

    def _undecided(self):
        return self._waiting() + [c for c in self._granted() if c.uses_at > self.lock.now]

    def _grants(self):
        return [(caller.granted_at, caller.request.count) for caller in self._granted()]

    def _is_short_of_tokens(self):
        return any(at_ms >= self.lock.now for at_ms, _ in self._grants())

    def _signal(self, message):
        self.lock.receive(*signal_of(message))
        self.lock.read()

    def _send(self, caller):
        if caller.is_process:
            self._hear(caller, self.lock.update(caller.request))
        else:
            self._signal(caller.request)
        self._step()

    def _hear(self, caller, notice):
        now = self.lock.now
        if notice.kind == Notice.WAITING:
            assert caller.waits, "once"
            caller.back_at = now + notice.wait_ms
        elif notice.kind != Notice.GRANTED:
            assert caller.request.only_if_free and notice.kind == Notice.BUSY, "refusal"
            assert not caller.granted_at, "once"
            caller.waits = False
        elif caller.granted_at:
            is_forgotten = caller.era != self.era or notice.at_ms >= caller.granted_at + 120_000
            assert is_forgotten or notice.at_ms == caller.granted_at, "once"
            if not caller.is_process:
                self._signal(Release(id=notice.id, run_id=notice.run_id, unused=True))
        elif caller.waits:
            caller.waits, caller.era = False, self.era
            caller.granted_at, caller.uses_at = notice.at_ms, now + notice.wait_ms
            assert caller.uses_at >= caller.granted_at, "early"

    def _step(self):
        effects = self.lock.step()
        self.in_flight += notices_in(effects)
        if any(isinstance(effect, CloseLock) for effect in effects):
            self.era, self.has_terms = self.era + 1, False
            self.lock.start_afresh()

    def _next_event(self):
        backs = [caller.back_at for caller in self._waiting() if caller.is_process]
        return min(filter(None, [self.lock.timer_at, *backs]), default=None)

    def _run_event(self, at):
        self.lock.now = max(self.lock.now, at)
        due = [c for c in self._waiting() if c.is_process and c.back_at <= self.lock.now]
        for caller in due:
            self._send(caller)
        if not due:
            self._step()


def _one_of(callers, pick):
    callers = list(callers)
    return callers[-1 - pick % len(callers)]
