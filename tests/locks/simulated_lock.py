"""The lock workflow's shell without a server: the real table, payloads and history events."""

from itertools import count

from temporalio.api.history.v1 import HistoryEvent

from temporal_threads.locks import protocol
from temporal_threads.locks.ledger import rebuild
from temporal_threads.locks.protocol import VERSION, encode
from temporal_threads.locks.table.pool import PoolTable, table_for
from temporal_threads.proto.locks_pb2 import Member, Notice, Request, Start, State

GO_TIMEOUT_MS = 100
RUN_ID = "00000000-0000-4000-8000-000000000000"


def signal_of(message, sender="w"):
    """As it goes over the wire. None is a Go caller's request, and a number its release."""
    if isinstance(message, int):
        message = protocol.release_name(message)
    if message is None:
        return protocol.REQUEST_LOCK_SIGNAL_NAME, [encode(sender)]
    return protocol.signal_for(message, sender)


def member(name, **fields):
    return Member(name=name, mutex_id=protocol.Address("mutex", "n", name).lock_id, **fields)


class SimulatedLock:
    def __init__(self, *, pool=False, lock_id="mutex:n:r"):
        self.now = 1_800_000_000_000
        self.id = lock_id
        self._loan_ids = (f"{lock_id}-{number}" for number in count())
        self._recover(State(pool=pool))

    def receive(self, name, args):
        """A signal is in the history at once, and in the table only after ``read``."""
        event = self._event().workflow_execution_signaled_event_attributes
        event.signal_name = name
        event.input.payloads.extend(arg.payload for arg in args)
        self.inbox.append(protocol.read_signal(name, args, GO_TIMEOUT_MS))

    def read(self):
        self.table.apply(self.inbox.pop(0), self.now)

    def publish(self):
        """Gives the new memo, if it has changed."""
        if not self.table.validity_changed:
            return None
        self.table.validity_changed, validity = False, self.table.validity()
        memo = self._event().workflow_properties_modified_event_attributes.upserted_memo
        memo.fields[protocol.VALIDITY_MEMO].CopyFrom(encode(validity).payload)
        return validity

    def send(self, at_most=None):
        sent = []
        while len(sent) != at_most and (notice := self.table.take_notice()):
            notice.lock_id = self.id
            self._record_sending(notice.workflow_id, notice)
            sent.append(notice)
        return sent

    def borrow(self):
        if isinstance(self.table, PoolTable):
            self.table.borrow(self._loan_ids.__next__)

    def send_letters(self):
        table, sent = self.table, []
        while isinstance(table, PoolTable) and (
            letter := table.loans.take_letter(table.next_token, only_returns=False)
        ):
            self._record_sending(letter.mutex_id, letter.message)
            sent.append(letter)
        return sent

    def lend(self):
        """Answer for mutexes that nobody else wants. Says whether there is more to read."""
        self.borrow()
        for mutex_id, message, _ in self.send_letters():
            if isinstance(message, Request):
                grant = Notice(kind=Notice.GRANTED, lock_id=mutex_id, id=message.id, token=1)
                self.receive(*signal_of(grant))
        return bool(self.inbox)

    def task(self, *messages, at_most=None):
        """Workflow tasks over these messages and the loans for them. Gives the notices sent."""
        for message in messages:
            self.receive(*signal_of(message))
        while True:
            while self.inbox:
                self.read()
            self.table.advance(self.now)
            if not self.lend():
                break
        self.publish()
        return self.send(at_most)

    def _record_sending(self, target, message):
        event = self._event().signal_external_workflow_execution_initiated_event_attributes
        event.workflow_execution.workflow_id = target
        event.signal_name, args = protocol.signal_for(message, self.id)
        event.input.payloads.extend(arg.payload for arg in args)

    def roll_over(self):
        """Gives the bytes that were carried."""
        assert not self.inbox
        args = self._begin(Start(version=VERSION, state=self.table.state()))
        state = protocol.read_start(args)[0].state
        self.table = table_for(state)(state)
        return sum(arg.payload.ByteSize() for arg in args)

    def terminate(self):
        """Start its successor too. Gives the bytes that were recovered."""
        self._event().workflow_execution_terminated_event_attributes.SetInParent()
        self.now += 1
        return self._recover(rebuild(self._history))

    def _recover(self, state):
        self._begin(Start(version=VERSION))
        found = encode(Start(version=VERSION, state=state)).payload
        self._event().marker_recorded_event_attributes.details["result"].payloads.append(found)
        state = protocol.decode(found, Start).state
        state.next_token = max(state.next_token, self.now * 1000)
        self.table = table_for(state).inherit(state, self.now)
        return found.ByteSize()

    def _begin(self, start):
        self._history, self.inbox = [], []
        args = protocol.start_args("n" * 255, "r" * 255, start, GO_TIMEOUT_MS)
        started = self._event().workflow_execution_started_event_attributes
        started.input.payloads.extend(arg.payload for arg in args)
        return args

    def _event(self):
        self._history.append(HistoryEvent())
        self._history[-1].event_time.FromMilliseconds(self.now)
        return self._history[-1]
