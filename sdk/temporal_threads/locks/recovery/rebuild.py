"""Rebuilding a lock's table from the history of one of its runs.

The history has the run's first state, the signals that it received, the signals that it sent and
its memos. It does not show which received signals the run had acted on, nor whether the sent ones
arrived. Running the lock's policy over the signals again could therefore grant other callers than
the run did. So the table is driven by its own operations, under a policy that decides nothing:

- A request waits until the history shows an answer being sent.
- A grant that was sent counts, because it may have arrived.
- Time alone ends no lease. A grace period starts only at a release, or at a memo that told the
  holder's activities to stop.

A rate limit's grant leaves no holder that could be told again, so its request waits until the
history shows that the grant was delivered. Its bucket is not rebuilt: the successor's starts empty.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent

from temporal_threads import compat
from temporal_threads.locks import protocol
from temporal_threads.locks.protocol import GoCallerRelease, LockMessage, go
from temporal_threads.locks.protocol.rates import is_from_process
from temporal_threads.locks.protocol.terms import version_of_state
from temporal_threads.locks.recovery.recorded_policy import RecordedPolicy
from temporal_threads.locks.table import outcomes, sizes
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.policies.permits import agreeing_with_latest
from temporal_threads.locks.table.policies.pool import latest_for_each_member
from temporal_threads.locks.table.table import Table
from temporal_threads.locks.table.tickets import TicketKey, key_answered_by, key_of, may_leave
from temporal_threads.proto.locks_pb2 import (
    Bucket,
    Custody,
    Member,
    Notice,
    Recall,
    Release,
    Report,
    Request,
    Resize,
    Revoke,
    Start,
    State,
    Ticket,
    Validity,
)
from temporal_threads.runtime import wire

_REFUSALS = (Notice.BUSY, Notice.QUEUE_FULL, Notice.PERMITS_DIFFER, Notice.GO_HOSTED)


def rebuild_state(
    events: Sequence[HistoryEvent],
    config: TableConfig,
    *,
    unread: Sequence[HistoryEvent] = (),
    pool: bool = False,
    follower: Callable[[State, TableConfig], TableRebuilder] | None = None,
) -> State:
    """Give the state that a successor of the run with these ``events`` has to inherit.

    ``unread`` has the signals that later runs received and never acted on. If there are no
    ``events``, those signals are applied to an empty lock. ``follower`` makes a subclass of
    ``TableRebuilder``, for a caller that wants to see each step.
    """
    started = (events or [HistoryEvent()])[0].workflow_execution_started_event_attributes
    start, go_timeout_ms = protocol.read_start(started.input.payloads)
    if events and not start.HasField("state"):
        # The run began by recovering too, and that was its first local activity.
        recovered = next(filter(None, map(compat.local_activity_result, events)))
        start = protocol.decode(recovered, Start)
    start.state.pool |= pool
    config = config.within_payload(start.limits.payload_bytes)
    rebuilder, at = (follower or TableRebuilder)(start.state, config), 0
    sent_signals: dict[int, tuple[str, Sequence[Payload]]] = {}
    for event in (*events, *unread):
        at = event.event_time.ToMilliseconds()
        if event.HasField("workflow_execution_signaled_event_attributes"):
            received = event.workflow_execution_signaled_event_attributes
            with suppress(ValueError, RecursionError, protocol.NewerProtocolError):
                name, args = received.signal_name, received.input.payloads
                message = protocol.read_signal(name, args, go_timeout_ms)
                if rebuilder.outlives_go_timeout(message, at):
                    go_timeout_ms = protocol.DEFAULT_GO_TIMEOUT_MS
                    message = protocol.read_signal(name, args, go_timeout_ms)
                rebuilder.received(message, at)
        elif event.HasField("signal_external_workflow_execution_initiated_event_attributes"):
            sent = event.signal_external_workflow_execution_initiated_event_attributes
            target = sent.workflow_execution.workflow_id
            rebuilder.sent(target, sent.signal_name, sent.input.payloads, at)
            sent_signals[event.event_id] = sent.signal_name, sent.input.payloads
        elif (initiated := _signal_settled_by(event)) in sent_signals:
            rebuilder.settled(*sent_signals.pop(initiated))
        elif event.HasField("workflow_properties_modified_event_attributes"):
            memo = event.workflow_properties_modified_event_attributes.upserted_memo
            rebuilder.published(wire.decode(memo.fields[protocol.VALIDITY_MEMO], Validity), at)
    return rebuilder.state(at)


def _signal_settled_by(event: HistoryEvent) -> int | None:
    """Give the ID of the event that sent a signal, if ``event`` says how its delivery ended."""
    if event.HasField("external_workflow_execution_signaled_event_attributes"):
        return event.external_workflow_execution_signaled_event_attributes.initiated_event_id
    if event.HasField("signal_external_workflow_execution_failed_event_attributes"):
        return event.signal_external_workflow_execution_failed_event_attributes.initiated_event_id
    return None


class TableRebuilder:
    """Applies the events of one history, in their order, to a table that grants nothing itself.

    That table may have more holders and waiters than the run's ever had, because some tickets
    leave a table without a trace in the history. ``state`` drops the surplus.
    """

    def __init__(self, state: State, config: TableConfig) -> None:
        self._is_pool = state.pool
        self._is_rate_limit = state.HasField("bucket")
        self._table = Table(state, config, RecordedPolicy)
        assert isinstance(self._table.policy, RecordedPolicy)
        self._policy = self._table.policy
        self._refused: dict[TicketKey, Ticket] = {}
        """A second copy of such a request may have been granted before the refusal was sent."""

    def outlives_go_timeout(self, message: LockMessage, at: int) -> bool:
        return self._table.outlives_go_timeout(message, at)

    def received(self, message: LockMessage, at: int) -> None:
        """Follow a signal that the run received. An extension counts only once it is answered."""
        table = self._table
        match message:
            case Ticket():
                self._request_received(message, at)
            case Release():
                if table.find((message.id, message.run_id)):
                    # A ticket that still waits here may have held in the run's own table.
                    table.raise_counters(next_token=message.next_token)
                table.apply(message, at)
            case Revoke():
                # The run may have closed before it told the holder's activities. With a deadline
                # that has passed, the successor ends the lease and gives it a whole grace period.
                for ticket in table.leases(message.token or None):
                    table.set_deadline(ticket, at)
                    if message.force:
                        table.override_reports(ticket)
            case (
                GoCallerRelease()
                | Report()
                | Member()
                | Notice()
                | Recall()
                | Resize()
                | Custody(closed=False)
            ):
                table.apply(message, at)

    def sent(self, workflow_id: str, signal: str, args: Sequence[Payload], at: int) -> None:
        """Follow a signal that the run sent to ``workflow_id``."""
        match signal:
            case protocol.REQUEST_LOCK_SIGNAL_NAME:
                self._policy.request_sent(workflow_id, protocol.decode(args[1], Request))
            case protocol.RELEASE_SIGNAL:
                self._policy.release_sent(workflow_id, protocol.decode(args[0], Release))
            case protocol.ACQUIRE_LOCK_SIGNAL_NAME if len(args) == 1:
                token = go.released_token(go.read_release_name(args[0]))
                self._go_grant_sent(workflow_id, token or 0, at)
            case protocol.ACQUIRE_LOCK_SIGNAL_NAME | protocol.NOTICE_SIGNAL:
                self._notice_sent(protocol.decode(args[-1], Notice), at)

    def settled(self, signal: str, args: Sequence[Payload]) -> None:
        """Follow the news that a signal which the run sent has arrived, or never will."""
        if self._is_rate_limit and signal == protocol.ACQUIRE_LOCK_SIGNAL_NAME:
            self._table.remove(key_answered_by(protocol.decode(args[-1], Notice)))

    def published(self, validity: Validity, at: int) -> None:
        """Follow a memo that the run wrote."""
        for ticket in self._table.holders.values():
            if ticket.token <= validity.through and ticket.token not in validity.deadlines_ms:
                self._table.end_lease(ticket, at)

    def state(self, closed_at: int) -> State:
        """Give the state for ``Table.inherit``. It fits one payload."""
        table = self._table
        state = State(
            pool=self._is_pool,
            next_token=table.next_token,
            next_place=table.next_place,
            holders=self._remaining_holders(closed_at),
            permits=self._policy.permits,
            bucket=Bucket(starts_empty=True) if self._is_rate_limit else None,
        )
        self._policy.count_losses(closed_at)
        if self._policy.free.lost:
            # Otherwise a semaphore would next say "released" of a permit, and hide this loss.
            state.free.lost = self._policy.free.lost
        for ticket in state.holders:
            # The grant may have arrived, so the successor must not treat its own copy as the first.
            # A Go caller is sent its grant only once, so for it the count shows whether it was.
            if ticket.grants_sent or not go.is_go_caller(ticket):
                ticket.grants_sent = 2
        sizes.fit_reports(state.holders, table.config)
        self._add_what_fits(state)
        state.version = version_of_state(state)
        for loan in state.loans:
            # What a terminated run has sent may never arrive.
            loan.sent = False
            # Some leases end without a trace in the history, so the last one is not known.
            loan.outcome, loan.kept_until_ms = Notice.UNKNOWN, 0
        return state

    def _request_received(self, ticket: Ticket, at: int) -> None:
        known = None if go.is_go_caller(ticket) else self._table.find(key_of(ticket))
        if known is None or may_leave(known, at):
            self._table.assign_place(ticket, at)
            self._table.remove(key_of(ticket))
            self._table.enqueue(ticket)

    def _notice_sent(self, notice: Notice, at: int) -> None:
        table, key = self._table, key_answered_by(notice)
        table.raise_counters(next_place=notice.place + 1)
        if notice.kind == Notice.GRANTED:
            refused = self._refused.pop(key, None)
            if refused and not table.find(key):
                table.enqueue(refused)
        ticket = table.find(key)
        if ticket is None:
            return
        if notice.kind == Notice.GRANTED and notice.token != ticket.token:
            if notice.previous == Notice.LOST:
                self._policy.count_losses(at)
                outcomes.take(self._policy.free, ticket.request)
            self._grant_sent(ticket, at, notice.token, notice.member, notice.deadline_ms)
            ticket.outcome = notice.previous
            self._policy.member_granted(notice.member)
        elif notice.kind == Notice.EXTENDED:
            table.set_deadline(ticket, notice.deadline_ms)
        elif notice.kind in _REFUSALS and key in table.waiters:
            table.remove(key)
            self._refused[key] = ticket

    def _go_grant_sent(self, workflow_id: str, token: int, at: int) -> None:
        """Find the request that a Go caller's grant answers, which the grant does not name.

        It is the holder with that token, if the run began with it, or else the earliest waiter.
        """
        for ticket in (*self._table.leases(token), *self._table.waiters.values()):
            if go.is_go_caller(ticket) and ticket.workflow_id == workflow_id:
                self._grant_sent(ticket, at, token, ticket.member, at + ticket.request.timeout_ms)
                return

    def _grant_sent(
        self, ticket: Ticket, at: int, token: int, member: str, deadline_ms: int
    ) -> None:
        self._table.start_lease(ticket, at, token=token, member=member, deadline_ms=deadline_ms)
        ticket.grants_sent = 1

    def _remaining_holders(self, closed_at: int) -> list[Ticket]:
        """Give the holders, without those that must have left the run's own table."""
        holders = latest_for_each_member(self._table.holders.values())
        holders = [ticket for ticket in holders if not may_leave(ticket, closed_at)]
        return agreeing_with_latest(holders) if self._policy.permits is None else holders

    def _add_what_fits(self, state: State) -> None:
        """Add the loans, members and waiters to a state that has its holders.

        The history does not show a member or a Go caller being refused for lack of room, so the
        limits have to be applied again. A waiter that is left out will repeat its request.
        """
        config = self._table.config
        loans = {loan.member: loan for loan in self._policy.loans.values()}
        in_use = [loans.pop(t.member) for t in state.holders if t.member in loans]
        state.loans.extend(loan for loan in in_use if loan.ends_ms)
        holder_bytes = sum(map(sizes.of_ticket, state.holders))
        room = config.max_bytes - holder_bytes - sizes.of_members(state)
        room -= 0 if state.pool else sizes.GRANT_BYTES * len(state.holders)
        spare = config.spare_ticket_bytes - holder_bytes
        # Holders that fit in the spare room may have come after members had filled the table.
        in_spare_room = holder_bytes if spare >= 0 else 0
        held = sizes.held_members(state)
        for member in self._policy.members.values():
            counted = sizes.of_member(held[member.name]) if member.name in held else 0
            if (more := sizes.of_member(member) - counted) <= room + in_spare_room:
                room -= more
                state.members.append(member)
                if member.name in loans:
                    state.loans.append(loans[member.name])
        # A process may have had its tokens through an update. If it has not, it will ask again.
        waiters = [t for t in self._table.waiters.values() if not is_from_process(t)]
        waiters.sort(key=lambda ticket: ticket.place)
        room = max(room, spare)
        for ticket in waiters[: config.max_waiters]:
            if (room := room - sizes.of_ticket(ticket)) >= 0:
                state.waiters.append(ticket)
