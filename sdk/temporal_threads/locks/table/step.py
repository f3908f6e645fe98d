"""A lock as a state machine: messages and the time go in, and effects come out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from temporal_threads.locks.protocol import LockMessage
from temporal_threads.locks.protocol.go import is_go_caller
from temporal_threads.locks.table.effects import (
    CloseLock,
    LockEffect,
    MutexMessage,
    ProbeHolders,
    PublishValidity,
    RecallLoan,
    RollOver,
    SendNotices,
    SetTimer,
    SignalMutexes,
    StartMutexes,
)
from temporal_threads.locks.table.table import Table
from temporal_threads.proto.locks_pb2 import Notice, Release, Report, Request, Ticket
from temporal_threads.runtime import shares

# A closed holder has to be noticed within 5 s, and a timer can be a second late.
_PROBE_INTERVAL_MS = 3_500
_LONGEST_PROBE_INTERVAL_MS = 60_000
_LONGEST_RECALL_INTERVAL_MS = 3_600_000
_MAX_SIGNALS_IN_FLIGHT = 200
_MUTEX_STARTS_PER_ACTIVITY = 25


class HistoryUse(NamedTuple):
    """How full the history of the lock's run is."""

    share: float
    """The largest share that it has used of its limits on events, bytes and signals."""
    continue_as_new_suggested: bool


class LockStateMachine:
    """Everything that one run of a lock's workflow decides.

    The driver passes it a batch of messages with ``receive``, calls ``step``, and carries out the
    effects in order. It reports the outcome of each signal and local activity as soon as it has
    it, and takes another step after any message, report or timer.

    The effects become the workflow's commands, so their order is a stored format.
    """

    def __init__(
        self,
        table: Table,
        lock_id: str,
        new_id: Callable[[], str],
        now: int,
        *,
        closes_at_once: Callable[[], bool] = lambda: False,
        waits_quietly: Callable[[], bool] = lambda: True,
        skips_time: Callable[[], bool] = lambda: False,
    ) -> None:
        """``new_id`` must give an ID that no run of this lock has ever used.

        ``closes_at_once`` is asked when the lock is idle, and says whether to close without a wait.
        ``waits_quietly`` is asked while callers wait. It says whether the driver watches the
        holders in ``watched``. If not, the lock has to probe them every few seconds.
        ``skips_time`` says whether the server does. No watch can then keep up with its clock.
        """
        self.table = table
        self.activity_running = False
        """Only one local activity runs at a time, because two could replay in another order."""
        self.watched: list[Ticket] = []
        """After a step, the tickets whose closing the driver has to report, by ``HolderClosed``."""
        self._lock_id = lock_id
        self._waits_quietly = waits_quietly
        self._skips_time = skips_time
        self._new_id = new_id
        self._closes_at_once = closes_at_once
        self._began_with_settings = table.policy.has_settings
        self._was_reset = False
        self._signals_in_flight = 0
        self._undelivered: dict[tuple[str, str, type], MutexMessage] = {}
        """Messages for mutexes that were not running, by mutex, loan and type of message."""
        self._probed_at = 0
        self._busy_at = now

    def receive(self, message: LockMessage | None, now: int) -> None:
        """Act on a signal. None stands for a malformed one, which only puts off an idle exit."""
        # Work that an operator has overridden goes on being reported until the lock has closed.
        if not isinstance(message, Report):
            self._busy_at = now
        if message is not None:
            self.table.apply(message, now)

    def notice_sent(self, notice: Notice, now: int, *, arrived: bool) -> None:
        """Report the outcome of one notice of ``SendNotices``."""
        self._signals_in_flight -= 1
        # After a reset, any notice in flight came from the table that has been replaced.
        if not arrived and notice.kind == Notice.GRANTED and not self._was_reset:
            self.table.policy.grant_undeliverable(notice, now)
            self.table.grant_undeliverable(notice.token, now)

    def mutex_message_sent(self, sent: MutexMessage, *, arrived: bool) -> None:
        """Report the outcome of one message of ``SignalMutexes``."""
        self._signals_in_flight -= 1
        if not arrived and sent.member and isinstance(sent.message, Request | Release):
            self._undelivered[sent.mutex_id, sent.message.id, type(sent.message)] = sent

    def activity_finished(
        self, now: int, closed_tokens: Iterable[int] = (), closed_places: Iterable[int] = ()
    ) -> None:
        """Report the end of the local activity, with the holders and waiters found closed."""
        self.activity_running = False
        for token in closed_tokens:
            self.table.holder_closed(token, now)
        for place in closed_places:
            self.table.waiter_closed(place)

    def replace_after_reset(self, table: Table) -> None:
        """Go on with the table that was recovered from the run which a reset ended.

        A reset takes back no grant, so that table is the one that counts. Recovery can start only
        from a run's first state, so this run sends no more signals and rolls over when it can.
        """
        self.table = table
        self._was_reset = True

    def step(self, now: int, history: HistoryUse) -> list[LockEffect]:
        """Bring the table up to ``now``, and give what the workflow has to do."""
        self.watched = []
        self.table.advance(now)
        self.table.policy.end_batch(self._new_id)
        return list(self._effects(now, history))

    def _effects(self, now: int, history: HistoryUse) -> Iterator[LockEffect]:
        if validity := self.table.take_validity():
            yield PublishValidity(validity)
        rolling_over = self._was_reset or self._must_roll_over(history)
        if not self._was_reset:
            yield from self._signal_mutexes(rolling_over)
            yield from self._start_mutexes()
        if rolling_over:
            # A signal is delivered only if its run is still open when the server gets to it.
            if not self._signals_in_flight and not self.activity_running:
                yield RollOver(self.table.state(), self.table.validity())
            return
        yield from self._send_notices()
        if not self.table.idle or self._signals_in_flight:
            self._busy_at = now
        elif not self.activity_running and (
            now >= self._busy_at + self.table.config.idle_ms or self._closes_at_once()
        ):
            yield CloseLock()
            return
        yield from self._probe_and_set_timer(now, history)

    def _must_roll_over(self, history: HistoryUse) -> bool:
        # An older host that recovers this run skips the signals that are too new for it, and would
        # forget a size or a drain. It does stop at a run whose first state is too new.
        has_new_settings = self.table.policy.has_settings and not self._began_with_settings
        is_long = history.share >= shares.LOCK_ROLLOVER or history.continue_as_new_suggested
        if not is_long and not has_new_settings:
            return False
        # A Go caller sends its release to the run that it asked, and so cannot reach the next run.
        return history.share >= shares.LOCK_FORCED_ROLLOVER or not self.table.has_go_callers

    def _signal_mutexes(self, rolling_over: bool) -> Iterator[SignalMutexes]:
        messages = []
        while self._signals_in_flight < _MAX_SIGNALS_IN_FLIGHT and (
            message := self.table.policy.take_mutex_message(rolling_over=rolling_over)
        ):
            self._signals_in_flight += 1
            messages.append(message)
        if messages:
            yield SignalMutexes(messages)

    def _start_mutexes(self) -> Iterator[StartMutexes]:
        if self._undelivered and not self.activity_running:
            self.activity_running = True
            keys = list(islice(self._undelivered, _MUTEX_STARTS_PER_ACTIVITY))
            yield StartMutexes([self._undelivered.pop(key) for key in keys])

    def _send_notices(self) -> Iterator[SendNotices]:
        notices = []
        while self._signals_in_flight < _MAX_SIGNALS_IN_FLIGHT and (
            notice := self.table.take_notice()
        ):
            self._signals_in_flight += 1
            notice.lock_id = self._lock_id
            notices.append(notice)
        if notices:
            yield SendNotices(notices)

    def _probe_and_set_timer(self, now: int, history: HistoryUse) -> Iterator[LockEffect]:
        table = self.table
        times = [table.next_due(), self._busy_at + table.config.idle_ms if table.idle else None]
        holders = table.watched_holders() if table.needs_probes else []
        holders += table.policy.obstructing_waiters()
        quiet = holders and table.is_awaited and not table.borrower and self._waits_quietly()
        self.watched = holders if quiet else []
        if holders and not self.activity_running:
            seen_at = min(ticket.granted_ms or ticket.asked_ms for ticket in holders)
            last_known_open = max(self._probed_at, seen_at)
            probe_at = last_known_open + self._probe_interval(holders, history)
            if now >= probe_at or table.must_recall:
                yield self._start_probe(holders, now)
            else:
                times.append(probe_at)
        if earliest := min(filter(None, times), default=None):
            yield SetTimer(earliest)

    def _probe_interval(self, holders: list[Ticket], history: HistoryUse) -> int:
        table = self.table
        if self._skips_time():
            # The interval grows with the wait, so that a year takes few more probes than a day.
            latest_grant = max(ticket.granted_ms for ticket in holders)
            latest_request = max((ticket.asked_ms for ticket in table.waiters.values()), default=0)
            waited = self._probed_at - max(latest_grant, latest_request)
            return max(waited // 2, _PROBE_INTERVAL_MS)
        if self.watched:
            return table.config.quiet_probe_ms
        if table.borrower and table.waiters and not table.try_waiters:
            # The interval doubles with each recall. A pool that has heard one watches its own
            # holder, and many mutexes may be recalling from that pool.
            first_waiter = next(iter(table.waiters.values()))
            waited = self._probed_at - max(first_waiter.asked_ms, table.borrower.granted_ms)
            if waited > _LONGEST_PROBE_INTERVAL_MS and self._waits_quietly():
                return min(waited, _LONGEST_RECALL_INTERVAL_MS)
            return min(max(waited, _PROBE_INTERVAL_MS), _LONGEST_PROBE_INTERVAL_MS)
        if history.continue_as_new_suggested and all(map(is_go_caller, holders)):
            # Probes use up history, which has to last while Go callers put off the rollover.
            return _LONGEST_PROBE_INTERVAL_MS
        return _PROBE_INTERVAL_MS

    def _start_probe(self, holders: list[Ticket], now: int) -> ProbeHolders | RecallLoan:
        self.activity_running = True
        self._probed_at = now
        self.table.probe_started()
        if borrower := self.table.borrower:
            recall = self.table.take_recall()
            recall.lock_id = self._lock_id
            return RecallLoan(borrower.workflow_id, recall)
        return ProbeHolders(holders)
