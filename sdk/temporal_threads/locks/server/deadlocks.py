"""Searching for deadlocks, and breaking them, from the process of a caller that may be in one.

A search runs outside every history, so it changes no command until it breaks a deadlock. It begins
when a caller notes a new ``Suspect``, and again when the suspect's lock changes in a way that could
close a cycle. A long poll of the lock's history, which is not billed, tells of such changes.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar

from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.testservice.v1 import LockTimeSkippingRequest, UnlockTimeSkippingRequest
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowQueryFailedError
from temporalio.service import RPCError

from temporal_threads.client.lookup import describe, is_missing_workflow, is_running
from temporal_threads.client.querying import query_raw
from temporal_threads.locks import protocol
from temporal_threads.locks.background import in_background, start_in_background
from temporal_threads.locks.blocking import AT_ONCE_SECONDS
from temporal_threads.locks.protocol.waits import DEADLOCK, REVIEW_QUERY, Suspect
from temporal_threads.locks.status.callers import CallerReader
from temporal_threads.locks.status.cycles import describe_cycle
from temporal_threads.locks.status.survey import Survey
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.deadlocks import LockView, Wait, victim_of
from temporal_threads.proto.locks_pb2 import Member, Notice, Release, Resize, Ticket
from temporal_threads.proto.waits_pb2 import Deadlock
from temporal_threads.runtime.tuning import Tuning
from temporal_threads.runtime.waker import WAKE_SIGNAL

logger = logging.getLogger(__name__)

_CONCURRENT_SEARCHES = 8
_MAX_POLLS = 200
_FIRST_RETRY_SECONDS = 0.5
# Overlapping cycles are broken in turn. The first victim gets this long to release what it holds.
_AFTER_BREAK_SECONDS = 2.0
_LONGEST_RETRY_SECONDS = 3600.0
# After this many searches without its ticket, a suspect is taken to have ended on another worker.
_MOST_ABSENCES = 7
# A lock that is not running has no history to poll. It is described, which is not billed either.
_LONGEST_DESCRIBE_SECONDS = 20.0
_HAND_OVER_SECONDS = 5.0
_SIGNAL_TIMEOUT = timedelta(seconds=5)
# A workflow's thread waits this long at most, as temporalio gives it two seconds in all.
_HOLD_CLOCK_SECONDS = 1.0
_CLOCK_POLL_SECONDS = 0.02

Owner = str | tuple[str, str]
"""Who has a suspect: a proxy, by its ID, or a workflow's run, by its two IDs."""


@dataclass
class _Case:
    """What has become of one suspect."""

    due_at: float
    """When to search for it next, on the monotonic clock."""
    absences: int = 0


class DeadlockSearcher:
    """Searches on behalf of one worker's runs, or of one event loop's requests."""

    clock_holds: ClassVar[set[object]] = set()
    """The searches of this process that are keeping a time-skipping server's clock still."""

    def __init__(self, client: Callable[[], Client], tuning: Tuning) -> None:
        """``client`` gives a plain client."""
        self.client = client
        self.tuning = tuning
        self.searches = asyncio.Semaphore(_CONCURRENT_SEARCHES)
        self.polls = asyncio.Semaphore(_MAX_POLLS)
        self.breaking = asyncio.Lock()
        """Every lock of a cycle may find it. One at a time looks again, so only one signals."""
        self.broken_at: dict[frozenset[object], float] = {}
        """When each of the cycles that were broken last was broken."""
        self._watches: dict[str, _LockWatch] = {}
        self._suspects: dict[Owner, set[Suspect]] = {}
        self._reviews: dict[tuple[str, str], asyncio.Task[object]] = {}
        self._holding_clock: asyncio.Task[None] | None = None
        self._was_used = self._is_closed = False

    @property
    def own_proxies(self) -> list[str]:
        return [owner for owner in self._suspects if isinstance(owner, str)]

    def note(
        self, owner: Owner, suspects: Mapping[Suspect, float], *, hold_clock: bool = False
    ) -> None:
        """Replace the suspects of ``owner``, and search for each new one after that many seconds.

        Any thread may call this. With ``hold_clock``, the search begins at once, and the
        time-skipping server skips no time until it is over.
        """
        self._was_used |= bool(suspects)
        if self._was_used:
            hold = hold_clock and bool(suspects)
            noted = start_in_background(self._note(owner, suspects, hold))
            if hold:
                with suppress(TimeoutError):
                    noted.result(_HOLD_CLOCK_SECONDS)

    def review_later(self, run: tuple[str, str]) -> None:
        """Have a run note its suspects in a while, by a query. Any thread may call this."""
        self._was_used = True
        if run not in self._reviews:
            start_in_background(self._review(run))

    async def hand_over(self, *, wake: bool) -> None:
        """Stop, once the worker has. With ``wake``, other workers take over for its runs."""
        if self._was_used:
            await in_background(self._hand_over(wake))

    async def _note(self, owner: Owner, suspects: Mapping[Suspect, float], hold: bool) -> None:
        if self._is_closed:
            return
        known = self._suspects.setdefault(owner, set())
        for suspect in suspects.keys() - known:
            known.add(suspect)
            if (watch := self._watches.get(suspect.lock_id)) is None:
                watch = self._watches[suspect.lock_id] = _LockWatch(self, suspect.lock_id)
            delay = max(0 if hold else suspects[suspect], AT_ONCE_SECONDS)
            watch.add(owner, suspect, time.monotonic() + delay)
        for suspect in known - suspects.keys():
            self.drop(owner, suspect)
        if not known:
            self._suspects.pop(owner, None)
        if hold and self._holding_clock is None:
            held = asyncio.Event()
            self._holding_clock = holding = asyncio.create_task(self._hold_clock(held))
            self.clock_holds.add(holding)
            holding.add_done_callback(self.clock_holds.discard)
            await held.wait()

    async def _review(self, run: tuple[str, str]) -> None:
        task = asyncio.current_task()
        assert task is not None
        if self._is_closed or self._reviews.setdefault(run, task) is not task:
            return
        await asyncio.sleep(self.tuning.deadlock_search_seconds)
        del self._reviews[run]
        try:
            if is_running(await describe(self.client(), *run)):
                handle = self.client().get_workflow_handle(run[0], run_id=run[1])
                await query_raw(self.client(), handle, REVIEW_QUERY)
        except RPCError:
            self.review_later(run)
        except WorkflowQueryFailedError:
            logger.debug("Workflow %r has moved to a worker that finds no deadlocks", run[0])

    def drop(self, owner: Owner, suspect: Suspect) -> None:
        """Forget a suspect, and stop watching its lock if it was the last there."""
        watch = self._watches.get(suspect.lock_id)
        if watch is None or not watch.cases.pop((owner, suspect), None):
            return
        self._suspects[owner].remove(suspect)
        if not self._suspects[owner]:
            del self._suspects[owner]
        if not watch.cases:
            self._watches.pop(suspect.lock_id).task.cancel()

    async def _hold_clock(self, held: asyncio.Event) -> None:
        service = self.client().service_client.test_service
        with suppress(RPCError):
            try:
                await service.lock_time_skipping(LockTimeSkippingRequest())
                held.set()
                while any(watch.is_busy for watch in self._watches.values()):
                    await asyncio.sleep(_CLOCK_POLL_SECONDS)
            finally:
                held.set()
                self._holding_clock = None
            await service.unlock_time_skipping(UnlockTimeSkippingRequest())

    async def _hand_over(self, wake: bool) -> None:
        self._is_closed = True
        runs = {*self._suspects, *self._reviews} if wake else set()
        tasks = [*(watch.task for watch in self._watches.values()), *self._reviews.values()]
        self._watches.clear()
        for task in tasks:
            task.cancel()
        tasks += filter(None, [self._holding_clock])
        with suppress(TimeoutError):
            async with asyncio.timeout(_HAND_OVER_SECONDS):
                await asyncio.gather(*tasks, *map(self._wake, runs), return_exceptions=True)

    async def _wake(self, run: Owner) -> None:
        assert isinstance(run, tuple)
        async with self.searches:
            await self.client().get_workflow_handle(run[0], run_id=run[1]).signal(WAKE_SIGNAL)


class _LockWatch:
    """Searches from one lock, for as long as this process has suspects there."""

    def __init__(self, searcher: DeadlockSearcher, lock_id: str) -> None:
        self.lock_id = lock_id
        self.cases: dict[tuple[Owner, Suspect], _Case] = {}
        self._searcher = searcher
        self._changed = asyncio.Event()
        self._is_searching = False
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._order_may_change = True
        self._known_requests: set[str] = set()
        self._following: asyncio.Task[None] | None = None
        self.task = asyncio.create_task(self._run())

    @property
    def is_busy(self) -> bool:
        """Whether a search is under way, or is about to begin."""
        return self._is_searching or self._due_at <= time.monotonic() + _AFTER_BREAK_SECONDS

    @property
    def _due_at(self) -> float:
        return min((case.due_at for case in self.cases.values()), default=math.inf)

    def add(self, owner: Owner, suspect: Suspect, due_at: float) -> None:
        # A caller whose evidence keeps changing must not put its search off for ever.
        replaced = (
            case.due_at for (_, old), case in self.cases.items() if old.ticket == suspect.ticket
        )
        self.cases[owner, suspect] = _Case(min(due_at, min(replaced, default=due_at)))
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._changed.set()

    def _search_in(self, seconds: float) -> None:
        for case in self.cases.values():
            case.due_at = min(case.due_at, time.monotonic() + seconds)
        self._changed.set()

    def _search_again(self) -> None:
        self._search_in(self._retry_seconds)
        self._retry_seconds = min(self._retry_seconds * 2, _LONGEST_RETRY_SECONDS)

    async def _run(self) -> None:
        try:
            while True:
                self._changed.clear()
                if (left := self._due_at - time.monotonic()) > 0:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(None if left == math.inf else left):
                            await self._changed.wait()
                    continue
                self._is_searching = True
                try:
                    async with self._searcher.searches:
                        await self._search()
                except Exception as error:
                    level = logging.DEBUG if isinstance(error, RPCError) else logging.ERROR
                    logger.log(
                        level, "Cannot search for deadlocks at %r", self.lock_id, exc_info=True
                    )
                    self._search_again()
                self._is_searching = False
        finally:
            if self._following is not None:
                self._following.cancel()

    async def _search(self) -> None:
        # A suspect that is not due yet keeps its own search, as others may not see it before then.
        now, cases = time.monotonic(), dict(self.cases)
        for case in cases.values():
            case.due_at = math.inf if case.due_at <= now else case.due_at
        if self._following is None or self._following.done():
            run = await describe(self._searcher.client(), self.lock_id)
            self._following = asyncio.create_task(self._follow(run))
        survey, cycles, is_complete = await self._look([self.lock_id])
        if cycles:
            async with self._searcher.breaking:
                await self._confirm_and_break(cycles, now)
        view = survey.locks[self.lock_id]
        self._known_requests = {ticket.request.id for ticket in view.state.waiters}
        # Without priorities or groups, no arrival or release changes who is in whose way.
        self._order_may_change = any(
            ticket.request.priority or ticket.request.group.id for ticket in view.state.waiters
        )
        absent = {key for key in cases if is_complete and not _has_ticket(view, key[1])}
        if cycles:
            self._retry_seconds = max(self._retry_seconds, _AFTER_BREAK_SECONDS)
        if cycles or absent or not is_complete:
            self._search_again()
        else:
            self._retry_seconds = _FIRST_RETRY_SECONDS
        for key, case in cases.items():
            case.absences = case.absences + 1 if key in absent else 0
            if case.absences == _MOST_ABSENCES:
                self._searcher.drop(*key)

    async def _look(self, lock_ids: list[str]) -> tuple[Survey, list[list[Wait]], bool]:
        searcher, tuning = self._searcher, self._searcher.tuning
        reader = CallerReader(searcher.client(), tuning.status_answer_seconds, searcher.own_proxies)
        with closing(reader):
            survey = Survey(reader, TableConfig.of(tuning))
            return survey, await survey.cycles(lock_ids), reader.is_complete

    async def _confirm_and_break(self, cycles: list[list[Wait]], began_at: float) -> None:
        """One look reads its callers at different times. What two looks agree on stood between."""
        searcher = self._searcher
        # A search from another lock may have broken a cycle since this one began.
        broken = {cycle for cycle, at in searcher.broken_at.items() if at >= began_at}
        if not (seen_before := set(map(_identity_of, cycles)) - broken):
            return
        survey, again, _ = await self._look([self.lock_id])
        searcher.broken_at = {}
        for cycle in again:
            if _identity_of(cycle) in seen_before:
                await self._break(survey, cycle)
                searcher.broken_at[_identity_of(cycle)] = time.monotonic()

    async def _break(self, survey: Survey, cycle: list[Wait]) -> None:
        victim = victim_of(cycle)
        ticket, own = victim.tickets[0], survey.askers[victim.key].said.leases
        message = Deadlock(
            lock_id=victim.lock_id,
            request_id=ticket.request.id,
            cycle=describe_cycle(survey, cycle).lines(),
            non_retryable=bool(victim.blocks - {(each.lock_id, each.token) for each in own}),
        )
        name, args = DEADLOCK.of(message)
        client = self._searcher.client()
        handle = client.get_workflow_handle(ticket.workflow_id, run_id=ticket.request.run_id)
        try:
            await handle.signal(name, args=args, rpc_timeout=_SIGNAL_TIMEOUT)
        except RPCError as error:
            if not is_missing_workflow(error):
                raise

    async def _follow(self, run: WorkflowExecutionDescription | None) -> None:
        """Watch the lock from where ``run`` stood. When that run is over, search and start anew."""
        client, delay = self._searcher.client, self._searcher.tuning.deadlock_search_seconds
        try:
            if run is not None and is_running(run):
                handle = client().get_workflow_handle(self.lock_id, run_id=run.run_id)
                async with self._searcher.polls:
                    events = handle.fetch_history_events(wait_new_event=True, skip_archival=True)
                    async for event in events:
                        if event.event_id > run.history_length and self._matters(event):
                            self._search_in(delay)
            else:
                pause = _FIRST_RETRY_SECONDS
                while not is_running(await describe(client(), self.lock_id)):
                    await asyncio.sleep(pause)
                    pause = min(pause * 2, _LONGEST_DESCRIBE_SECONDS)
        except RPCError:
            await asyncio.sleep(_LONGEST_DESCRIBE_SECONDS)
        self._search_in(delay)

    def _matters(self, event: HistoryEvent) -> bool:
        """Say whether an event could close a cycle with no change in what any holder waits for."""
        signal = event.workflow_execution_signaled_event_attributes
        try:
            message = protocol.read_signal(signal.signal_name, signal.input.payloads, 0)
        except (ValueError, protocol.NewerProtocolError):
            return False
        match message:
            case Resize() | Member() | Notice(kind=Notice.BUSY):
                return True
            case Ticket():
                is_held = any(suspect.holds for _, suspect in self.cases)
                is_repeat = message.request.id in self._known_requests
                may_pass = message.request.priority or self._order_may_change
                return not is_repeat and bool(is_held or may_pass)
            case Release():
                # The caller's run may have moved to another worker, and so have told only that one.
                for key in [key for key in self.cases if key[1].ticket == message.id]:
                    self._searcher.drop(*key)
                return self._order_may_change
        return False


def _has_ticket(view: LockView, suspect: Suspect) -> bool:
    tickets = view.holders.values() if suspect.holds else view.state.waiters
    return any(suspect.ticket in (ticket.request.id, ticket.workflow_id) for ticket in tickets)


def _identity_of(cycle: list[Wait]) -> frozenset[object]:
    return frozenset((wait.key, wait.blocks) for wait in cycle)
