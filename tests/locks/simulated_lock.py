"""A stand-in for the lock workflow that needs no server.

It drives the real state machine with real payloads, and writes the history events that recovery
reads. It has no rules of its own.
"""

from itertools import count

from temporalio.api.history.v1 import HistoryEvent

from temporal_threads.locks import protocol
from temporal_threads.locks.protocol import VERSION, encode, go
from temporal_threads.locks.recovery.rebuild import rebuild_state
from temporal_threads.locks.table import custody
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.effects import (
    ProbeHolders,
    PublishValidity,
    RecallLoan,
    RollOver,
    SendNotices,
    SetTimer,
    SignalMutexes,
    StartMutexes,
)
from temporal_threads.locks.table.policies import policy_for
from temporal_threads.locks.table.step import HistoryUse, LockStateMachine
from temporal_threads.locks.table.table import Table
from temporal_threads.proto.locks_pb2 import HolderClosed, Member, Notice, Request, Start, State
from temporal_threads.runtime.tuning import Tuning

CONFIG = TableConfig.of(Tuning())
GO_TIMEOUT_MS = 100
RUN_ID = "00000000-0000-4000-8000-000000000000"
EMPTY_HISTORY = HistoryUse(0, continue_as_new_suggested=False)
FULL_HISTORY = HistoryUse(1, continue_as_new_suggested=True)


def signal_of(message, sender="w"):
    """Give a signal's name and arguments. None is a Go request, and a token is a Go release."""
    if isinstance(message, int):
        message = go.GoHostRelease(go.release_name(message))
    if message is None:
        return protocol.REQUEST_LOCK_SIGNAL_NAME, [encode(sender)]
    return protocol.signal_for(message, sender)


def member(name, **fields):
    return Member(name=name, mutex_id=protocol.Address("mutex", "n", name).lock_id, **fields)


def notices_in(effects):
    return [notice for e in effects if isinstance(e, SendNotices) for notice in e.notices]


def mutex_messages_in(effects):
    return [message for e in effects if isinstance(e, SignalMutexes) for message in e.messages]


def _news_of_closed(ticket):
    if not ticket.token:
        return HolderClosed(places=[ticket.place])
    if ticket.request.carry:
        return custody.closed_message(ticket.token, ticket.custody.number)
    return HolderClosed(tokens=[ticket.token])


class SimulatedLock:
    """One lock through all its runs. A test moves ``now`` and says when each step is taken.

    Local activities end at once, and signals to mutexes arrive. The test has to report the outcome
    of each notice, unless it uses ``task``. An idle lock carries on instead of closing.
    """

    def __init__(self, *, pool=False, lock_id="mutex:n:r"):
        self.now = 1_800_000_000_000
        self.id = lock_id
        self.closed_workflows = set()
        """The IDs of the callers that a probe finds closed."""
        self.next_runs = {}
        """For each workflow and run ID that has continued as new, the next run's ID."""
        self.host_watches = True
        """Whether ``task`` also reports those callers, as a host that watches them does."""
        self.timer_at = None
        """When the latest step asked for the next one."""
        self._loan_ids = (f"{lock_id}-{number}" for number in count())
        self._start_from_recovery(State(pool=pool))

    @property
    def table(self):
        return self.machine.table

    def receive(self, name, args):
        """A signal is in the history at once, and in the table only after ``read``."""
        event = self._event().workflow_execution_signaled_event_attributes
        event.signal_name = name
        event.input.payloads.extend(arg.payload for arg in args)
        self.inbox.append(protocol.read_signal(name, args, GO_TIMEOUT_MS))

    def read(self):
        self.machine.receive(self.inbox.pop(0), self.now)

    def step(self, *, hold_notices=False, history=EMPTY_HISTORY):
        """Take one step, carry out its effects, and give them.

        With ``hold_notices`` the notices stay in the table, as when too many signals are in flight.
        """
        if hold_notices:
            self.table.take_notice = lambda: None
        effects = self.machine.step(self.now, history)
        if hold_notices:
            del self.table.take_notice
        self.timer_at = None
        for effect in effects:
            self._carry_out(effect)
        return effects

    def grant_loans(self, effects):
        """Answer a step's requests for mutexes, as mutexes that nobody else wants would."""
        for mutex_id, message, _ in mutex_messages_in(effects):
            if isinstance(message, Request):
                grant = Notice(kind=Notice.GRANTED, lock_id=mutex_id, id=message.id, token=1)
                self.receive(*signal_of(grant))

    def task(self, *messages, hold_notices=False):
        """Receive ``messages``, and step until nothing more is sent. Give the notices sent.

        Every loan is granted, and every notice arrives.
        """
        for message in messages:
            self.receive(*signal_of(message))
        sent = []
        while True:
            while self.inbox:
                self.read()
            effects = self.step(hold_notices=hold_notices)
            self.grant_loans(effects)
            self.acknowledge(notices_in(effects))
            sent += notices_in(effects)
            if self.continue_if_asked(effects):
                continue
            if self.host_watches and (closed := self.news_of_closed(self.machine.watched)):
                for message in closed:
                    self.receive(*signal_of(message))
            elif not notices_in(effects) and not mutex_messages_in(effects):
                return sent

    def news_of_closed(self, tickets):
        """Give what a host sends the lock when it looks at the runs of ``tickets``."""
        return [_news_of_closed(ticket) for ticket in tickets if self._has_closed(ticket)]

    def acknowledge(self, notices):
        for notice in notices:
            self.machine.notice_sent(notice, self.now, arrived=True)

    def roll_over(self):
        """Step with a full history until the run continues as new. Give the bytes carried over."""
        assert not self.inbox
        while not isinstance(last := self._step_towards_rollover(), RollOver):
            pass
        return self.continue_if_asked([last])

    def continue_if_asked(self, effects):
        """Continue as new if a step's ``effects`` say so. Give the bytes carried over, or 0."""
        if not effects or not isinstance(last := effects[-1], RollOver):
            return 0
        self.first_version = last.state.version
        args = self._start_history(Start(version=last.state.version, state=last.state))
        self._start_machine(Table.resume(protocol.read_start(args)[0].state, CONFIG, policy_for))
        return sum(arg.payload.ByteSize() for arg in args)

    def terminate(self):
        """Terminate the run and start its successor. Give the bytes that were recovered."""
        self._event().workflow_execution_terminated_event_attributes.SetInParent()
        self.now += 1
        return self._start_from_recovery(rebuild_state(self._history, CONFIG))

    def reset(self):
        """Give the machine a table that is recovered from the history, as a reset does."""
        state, self.inbox = rebuild_state(self._history, CONFIG), []
        state.next_token = max(state.next_token, self.now * 1000)
        self.machine.replace_after_reset(Table.inherit(state, CONFIG, policy_for, self.now))

    def _step_towards_rollover(self):
        effects = self.step(history=FULL_HISTORY)
        assert effects, "progress: the rollover waits for a notice that is still in flight"
        return effects[-1]

    def _carry_out(self, effect):
        match effect:
            case PublishValidity(validity):
                memo = self._event().workflow_properties_modified_event_attributes.upserted_memo
                memo.fields[protocol.VALIDITY_MEMO].CopyFrom(encode(validity).payload)
            case SignalMutexes(messages):
                for outgoing in messages:
                    self._record_sending(outgoing.mutex_id, outgoing.message)
                    self.machine.mutex_message_sent(outgoing, arrived=True)
            case SendNotices(notices):
                for notice in notices:
                    self._record_sending(notice.workflow_id, notice)
            case ProbeHolders(tickets):
                holders = [ticket for ticket in tickets if ticket.token]
                for message in self.news_of_closed(t for t in holders if t.request.carry):
                    self.receive(*signal_of(message))
                closed = [t.token for t in holders if not t.request.carry and self._has_closed(t)]
                places = [t.place for t in tickets if not t.token and self._has_closed(t)]
                self.machine.activity_finished(self.now, closed, places)
            case RecallLoan() | StartMutexes():
                self.machine.activity_finished(self.now)
            case SetTimer(at_ms):
                self.timer_at = at_ms

    def _has_closed(self, ticket):
        workflow_id, run_id, hands_over = custody.holding_run(ticket)
        if hands_over:
            run_id = self.next_runs.get((workflow_id, run_id), run_id)
        return workflow_id in self.closed_workflows or (workflow_id, run_id) in self.next_runs

    def _record_sending(self, target, message):
        event = self._event().signal_external_workflow_execution_initiated_event_attributes
        event.workflow_execution.workflow_id = target
        event.signal_name, args = protocol.signal_for(message, self.id)
        event.input.payloads.extend(arg.payload for arg in args)

    def _start_from_recovery(self, state):
        self.first_version = state.version
        """That of the state with which this run began, which an older host would recover from."""
        self._start_history(Start(version=VERSION))
        found = encode(Start(version=state.version, state=state)).payload
        self._event().marker_recorded_event_attributes.details["result"].payloads.append(found)
        state = protocol.decode(found, Start).state
        state.next_token = max(state.next_token, self.now * 1000)
        self._start_machine(Table.inherit(state, CONFIG, policy_for, self.now))
        return found.ByteSize()

    def _start_machine(self, table):
        self.machine = LockStateMachine(table, self.id, self._loan_ids.__next__, self.now)

    def _start_history(self, start):
        self._history, self.inbox = [], []
        args = protocol.start_args("n" * 255, "r" * 255, start, GO_TIMEOUT_MS)
        started = self._event().workflow_execution_started_event_attributes
        started.input.payloads.extend(arg.payload for arg in args)
        return args

    def _event(self):
        self._history.append(HistoryEvent())
        self._history[-1].event_time.FromMilliseconds(self.now)
        return self._history[-1]
