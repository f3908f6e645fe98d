"""The workflow that is a lock: a thin shell round the table.

Everything that it tells a caller leaves as a command, so nothing happens unless the workflow
task that decided it commits. Only a recall leaves earlier, as one too many does no harm.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Sequence
from datetime import timedelta
from itertools import islice
from typing import Any

from google.protobuf.message import Message
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import FailureError

from temporal_threads import compat
from temporal_threads.locks import protocol
from temporal_threads.locks.delivery import DELIVERIES_PER_CALL, Delivery, call_courier, delivery_of
from temporal_threads.locks.protocol import VERSION, Address, encode
from temporal_threads.locks.server.observer import TableObserver
from temporal_threads.locks.table.loans import Letter
from temporal_threads.locks.table.pool import PoolTable, table_for
from temporal_threads.locks.table.table import Table
from temporal_threads.proto.locks_pb2 import Holders, Notice, Release, Request, Start, State, Ticket
from temporal_threads.runtime import wire
from temporal_threads.runtime.run import find_run
from temporal_threads.runtime.waiting import Alarm

RECOVER_ACTIVITY = "temporal-threads.recover-lock"
PROBE_ACTIVITY = "temporal-threads.find-closed-holders"

IDLE_MS = 30_000
# A closed holder is to be noticed within 5 s, and a timer can be a second late.
_PROBE_MS = 3_500
# Probes use up history, and while Go callers put off the rollover that has to last.
_SPARING_PROBE_MS = 60_000
_MAX_UNACKED = 200
# Each takes tens of microseconds, and an activation may take two seconds.
_SIGNALS_PER_STEP = 2_000


class _Lock:
    def __init__(self) -> None:
        self._run = find_run()
        self._inbox: deque[tuple[int, str, Sequence[RawValue]]] = deque()
        """Signals, each with its number in the history."""
        self._table: Table | None = None
        self._stirred = False
        self._alarm = Alarm(self._run, self._stir)
        self._unacked = 0
        self._on_errand = False
        """A local activity is running. Two at once could replay in another order."""
        self._undelivered: dict[tuple[str, str, type], Delivery] = {}
        self._namespace = ""
        self._probed_at = 0
        self._busy_at = 0
        self._was_reset = False
        compat.on_reset(self._on_reset)

    @workflow.signal(dynamic=True)
    def on_signal(self, name: str, args: Sequence[RawValue]) -> None:
        self._inbox.append((self._run.signals_received, name, args))

    @workflow.query(name=protocol.STATUS_QUERY)
    def status(self) -> RawValue:
        return encode(self._table.state() if self._table else State(version=VERSION))

    def _stir(self) -> None:
        self._stirred = True

    def _on_reset(self) -> None:
        self._was_reset = self._stirred = True
        self._table = None

    async def serve(self, args: Sequence[Any]) -> None:
        start, go_timeout_ms = protocol.read_start(args)
        self._namespace, resource = (str(arg) for arg in [*args, "", ""][:2])
        if not start.HasField("state"):
            start = await self._recover(start)
            table = table_for(start.state).inherit(start.state, _now())
        else:
            table = table_for(start.state)(start.state)
        self._busy_at = _now()
        replaced = False
        while True:
            if self._was_reset:
                # A reset takes back no grant. What counts is the table of the run that it ended,
                # and only a new run can have that as its starting point.
                self._was_reset, replaced = False, True
                await workflow.wait_condition(lambda: not self._on_errand)
                start = await self._recover(
                    Start(version=VERSION, pool=start.state.pool, was_reset=True)
                )
                table = table_for(start.state).inherit(start.state, _now())
            await self._read_inbox(table, start, go_timeout_ms)
            if self._was_reset:
                continue
            self._table = table
            now = _now()
            table.advance(now)
            if isinstance(table, PoolTable):
                table.borrow(lambda: workflow.uuid4().hex)
            self._run.part(TableObserver).lock_changed(table, self._namespace)
            if table.validity_changed:
                table.validity_changed = False
                workflow.upsert_memo({protocol.VALIDITY_MEMO: encode(table.validity())})
            rolling_over = replaced or self._must_roll_over(table, start)
            if isinstance(table, PoolTable) and not replaced:
                self._send_letters(table, only_returns=rolling_over)
                self._start_mutexes()
            if not rolling_over:
                self._send_notices(table)
                if not table.idle or self._unacked:
                    self._busy_at = now
                elif now >= self._busy_at + IDLE_MS and not self._on_errand:
                    return
                self._set_alarm(table, now)
            # A signal is delivered only if its run is still open when the server gets to it.
            elif not self._unacked and not self._on_errand:
                carried = Start(version=VERSION, state=table.state(), limits=start.limits)
                workflow.continue_as_new(
                    args=protocol.start_args(self._namespace, resource, carried, go_timeout_ms),
                    memo={protocol.VALIDITY_MEMO: encode(table.validity())},
                )
            await self._next_event()

    async def _next_event(self) -> None:
        self._stirred = False
        # Counted by the plugin, which also sees the signals that only wake.
        signals = self._run.signals_received
        await workflow.wait_condition(lambda: self._stirred or self._run.signals_received > signals)

    async def _recover(self, start: Start) -> Start:
        found = await workflow.execute_local_activity(
            RECOVER_ACTIVITY,
            encode(start),
            result_type=RawValue,
            start_to_close_timeout=timedelta(minutes=2),
            retry_policy=RetryPolicy(
                timedelta(milliseconds=100), maximum_interval=timedelta(seconds=5)
            ),
        )
        start = protocol.decode(found, Start)
        start.state.next_token = max(start.state.next_token, workflow.time_ns() // 1000)
        return start

    async def _read_inbox(self, table: Table, start: Start, go_timeout_ms: int) -> None:
        read = 0
        while self._inbox and not self._was_reset:
            number, name, args = self._inbox.popleft()
            if number <= start.copied_signals:
                continue
            self._busy_at = _now()
            try:
                signal = protocol.read_signal(name, args, go_timeout_ms)
            except (ValueError, RecursionError) as error:
                workflow.logger.warning("Ignored a malformed %r signal: %r", name[:100], error)
                continue
            table.apply(signal, _now())
            read += 1
            if read % _SIGNALS_PER_STEP == 0:
                await asyncio.sleep(0.001)

    def _must_roll_over(self, table: Table, start: Start) -> bool:
        info, limits = self._run.info, start.limits
        used = max(
            info.get_current_history_length() / limits.history_events,
            info.get_current_history_size() / limits.history_bytes,
            self._run.signals_received / limits.signals,
        )
        if used < 0.5 and not info.is_continue_as_new_suggested():
            return False
        # A Go caller releases to the run that it asked, and so cannot reach the next.
        return used >= 0.8 or not table.has_go_callers()

    def _send_notices(self, table: Table) -> None:
        while self._unacked < _MAX_UNACKED and (notice := table.take_notice()):
            self._unacked += 1
            self._run.spawn_system_task(self._send(table, notice))

    async def _send(self, table: Table, notice: Notice) -> None:
        notice.lock_id = self._run.info.workflow_id
        target, run_id = notice.workflow_id, notice.run_id or None
        arrived = await self._signal(target, run_id, notice, hurry=bool(notice.id))
        if not arrived and notice.kind == Notice.GRANTED:
            table.grant_undeliverable(notice.token, _now())

    def _send_letters(self, table: PoolTable, *, only_returns: bool) -> None:
        while self._unacked < _MAX_UNACKED and (
            letter := table.loans.take_letter(table.next_token, only_returns=only_returns)
        ):
            self._unacked += 1
            self._run.spawn_system_task(self._send_letter(letter))

    async def _send_letter(self, letter: Letter) -> None:
        mutex_id, message, member = letter
        arrived = await self._signal(mutex_id, None, message, hurry=True)
        if not arrived and member and isinstance(message, Request | Release):
            delivery = delivery_of(Address("mutex", self._namespace, member), message, mutex_id)
            self._undelivered[mutex_id, message.id, type(message)] = delivery

    async def _signal(
        self, target: str, run_id: str | None, message: Message | str, *, hurry: bool
    ) -> bool:
        envelope = protocol.signal_for(message, self._run.info.workflow_id)
        arrived = await self._run.settings.waker.send(target, envelope, run_id=run_id, hurry=hurry)
        self._unacked -= 1
        self._stir()
        return arrived

    def _start_mutexes(self) -> None:
        if self._undelivered and not self._on_errand:
            keys = list(islice(self._undelivered, DELIVERIES_PER_CALL))
            self._begin_errand(_deliver([self._undelivered.pop(key) for key in keys]))

    def _begin_errand(self, errand: Awaitable[None]) -> None:
        async def run() -> None:
            await errand
            self._on_errand = False
            self._stir()

        self._on_errand = True
        self._run.spawn_system_task(run())

    def _set_alarm(self, table: Table, now: int) -> None:
        times = [table.next_due(), self._busy_at + IDLE_MS if table.idle else None]
        standing = [ticket for ticket in table.holders.values() if not ticket.free_at_ms]
        if standing and table.awaited and not self._on_errand:
            due = max(self._probed_at, min(ticket.granted_ms for ticket in standing))
            due += self._between_probes(table, standing)
            if now < due and not table.must_recall:
                times.append(due)
            else:
                self._probed_at, table.doubts_holder = now, False
                lent = table.borrower
                self._begin_errand(self._recall(table, lent) if lent else _probe(table, standing))
        if earliest := min(filter(None, times), default=None):
            self._alarm.ring_by(earliest / 1000)

    def _between_probes(self, table: Table, standing: list[Ticket]) -> int:
        if table.borrower and table.queued_since:
            # A pool that has heard watches its own holder, and many mutexes may be calling it.
            waited = self._probed_at - max(table.queued_since, table.borrower.granted_ms)
            return min(max(waited, _PROBE_MS), _SPARING_PROBE_MS)
        only_go = not any(ticket.request.id for ticket in standing)
        sparing = only_go and self._run.info.is_continue_as_new_suggested()
        return _SPARING_PROBE_MS if sparing else _PROBE_MS

    def _recall(self, table: Table, borrower: Ticket) -> Awaitable[None]:
        """It stands in for a probe: a pool that has closed is started again, and answers."""
        recall, pool_id = table.recall(), borrower.workflow_id
        recall.lock_id = self._run.info.workflow_id
        return _deliver([delivery_of(Address.of(pool_id, self._namespace), recall, pool_id)])


async def _deliver(deliveries: list[Delivery]) -> None:
    for delivery, refusal in zip(deliveries, await call_courier(deliveries), strict=True):
        if refusal:
            workflow.logger.warning("Lock %r takes no signal now: %s", delivery.lock_id, refusal)


async def _probe(table: Table, holders: list[Ticket]) -> None:
    try:
        closed = await workflow.execute_local_activity(
            PROBE_ACTIVITY,
            encode(Holders(holders=holders)),
            result_type=RawValue,
            start_to_close_timeout=compat.local_activity_timeout(),
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
    except FailureError:
        workflow.logger.warning("Could not see whether the holders still run", exc_info=True)
    else:
        for ticket in wire.decode(closed, Holders).holders:
            table.holder_closed(ticket.token, _now())


def _now() -> int:
    return workflow.time_ns() // 1_000_000


# The same workflow under each type that Go callers start. It is library code that keeps no
# global state, so a sandbox would only slow it.
@workflow.defn(name=protocol.WORKFLOW_TYPE, sandboxed=False)
class MutexWorkflow(_Lock):
    @workflow.run
    async def run(self, *args: Any) -> None:
        await self.serve(args)


@workflow.defn(name="mutexWorkflow", sandboxed=False)
class LowerCaseMutexWorkflow(_Lock):
    @workflow.run
    async def run(self, *args: Any) -> None:
        await self.serve(args)


@workflow.defn(name="perf.mutex-lock", sandboxed=False)
class PerfMutexWorkflow(_Lock):
    @workflow.run
    async def run(self, *args: Any) -> None:
        await self.serve(args)


LOCK_WORKFLOWS = (MutexWorkflow, LowerCaseMutexWorkflow, PerfMutexWorkflow)
