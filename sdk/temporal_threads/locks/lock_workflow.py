"""The workflow that is a lock: a thin shell round the table.

Everything that it tells a caller leaves as a command, so nothing happens unless the workflow
task that decided it commits.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import FailureError

from temporal_threads.locks import protocol
from temporal_threads.locks.protocol import VERSION, encode
from temporal_threads.locks.table import Table
from temporal_threads.proto.locks_pb2 import Holders, Notice, Start, State, Ticket
from temporal_threads.runtime import quirks, wire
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
        self._inbox: deque[tuple[str, Sequence[RawValue]]] = deque()
        self._table: Table | None = None
        self._stirred = False
        self._alarm = Alarm(self._run, self._stir)
        self._unacked = 0
        self._probing = False
        self._probed_at = 0
        self._busy_at = 0
        self._was_reset = False
        workflow.register_random_seed_callback(self._on_reset)

    @workflow.signal(dynamic=True)
    def on_signal(self, name: str, args: Sequence[RawValue]) -> None:
        self._inbox.append((name, args))

    @workflow.query(name=protocol.STATUS_QUERY)
    def status(self) -> RawValue:
        return encode(self._table.state() if self._table else State(version=VERSION))

    def _stir(self) -> None:
        self._stirred = True

    def _on_reset(self, _: int) -> None:
        self._was_reset = self._stirred = True

    async def serve(self, args: Sequence[Any]) -> None:
        start, go_timeout_ms = protocol.read_start(args)
        if not start.HasField("state"):
            start = await self._recover(start)
            self._table = Table.inherit(start.state, _now())
        else:
            self._table = Table(start.state)
        table = self._table
        self._busy_at = _now()
        replaced = False
        while True:
            if self._was_reset:
                # A reset takes back no grant. What counts is the table of the run that it ended,
                # and only a new run can have that as its starting point.
                self._was_reset, replaced = False, True
                await workflow.wait_condition(lambda: not self._probing)
                start = await self._recover(Start(version=VERSION, pool=table.pool))
                table = self._table = Table.inherit(start.state, _now())
            await self._read_inbox(table, go_timeout_ms)
            now = _now()
            table.advance(now)
            self._run.observer.lock_changed(table, str(args[0]) if args else "")
            if table.validity_changed:
                table.validity_changed = False
                workflow.upsert_memo({protocol.VALIDITY_MEMO: encode(table.validity())})
            if not (replaced or self._must_roll_over(table, start)):
                self._send_notices(table)
                if not table.idle or self._unacked:
                    self._busy_at = now
                elif now >= self._busy_at + IDLE_MS and not self._probing:
                    return
                self._set_alarm(table, now)
            # A signal is delivered only if its run is still open when the server gets to it.
            elif not self._unacked and not self._probing:
                carried = Start(version=VERSION, state=table.state(), limits=start.limits)
                namespace, resource = (str(arg) for arg in [*args, "", ""][:2])
                workflow.continue_as_new(
                    args=protocol.start_args(namespace, resource, carried, go_timeout_ms),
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

    async def _read_inbox(self, table: Table, go_timeout_ms: int) -> None:
        read = 0
        while self._inbox:
            name, args = self._inbox.popleft()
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
            self._run.chore(self._send(table, notice))

    async def _send(self, table: Table, notice: Notice) -> None:
        notice.lock_id = self._run.info.workflow_id
        granted = notice.kind == Notice.GRANTED
        args = [encode(protocol.release_name(notice.token))] if granted else []
        if notice.id:
            args.append(encode(notice))
        name = protocol.ACQUIRE_LOCK_SIGNAL_NAME if granted else protocol.NOTICE_SIGNAL
        target, run_id = notice.workflow_id, notice.run_id or None
        try:
            with self._run.settings.waker.signalling(target, run_id, hurry=bool(notice.id)):
                handle = workflow.get_external_workflow_handle(target, run_id=run_id)
                await handle.signal(name, args=args)
        except FailureError:
            if granted:
                table.grant_undeliverable(notice.token, _now())
        self._unacked -= 1
        self._stir()

    def _set_alarm(self, table: Table, now: int) -> None:
        times = [table.next_due(), self._busy_at + IDLE_MS if table.idle else None]
        standing = [ticket for ticket in table.holders.values() if not ticket.free_at_ms]
        if standing and (table.waiters or table.doubts_holder) and not self._probing:
            due = max(self._probed_at, min(ticket.granted_ms for ticket in standing))
            only_go = not any(ticket.request.id for ticket in standing)
            sparing = only_go and self._run.info.is_continue_as_new_suggested()
            due += _SPARING_PROBE_MS if sparing else _PROBE_MS
            if now < due:
                times.append(due)
            else:
                self._probing, table.doubts_holder = True, False
                self._run.chore(self._probe(table, standing))
        if earliest := min(filter(None, times), default=None):
            self._alarm.ring_by(earliest / 1000)

    async def _probe(self, table: Table, holders: list[Ticket]) -> None:
        self._probed_at = _now()
        try:
            closed = await workflow.execute_local_activity(
                PROBE_ACTIVITY,
                encode(Holders(holders=holders)),
                result_type=RawValue,
                start_to_close_timeout=quirks.local_activity_timeout(),
                retry_policy=RetryPolicy(maximum_attempts=1),
            )
        except FailureError:
            workflow.logger.warning("Could not see whether the holders still run", exc_info=True)
        else:
            for ticket in wire.decode(closed, Holders).holders:
                table.holder_closed(ticket.token, _now())
        self._probing = False
        self._stir()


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
