"""The workflow that is a lock: a thin shell that carries out the effects of ``LockStateMachine``.

Everything that it tells a caller leaves as a command, so nothing happens unless the workflow task
that decided it commits. Only a recall leaves earlier, because a needless one does no harm.
"""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ApplicationError, FailureError

from temporal_threads import compat
from temporal_threads.locks import protocol
from temporal_threads.locks.delivery.messages import Delivery, delivery_of
from temporal_threads.locks.delivery.workflow import deliver_from_workflow
from temporal_threads.locks.in_workflow.task_boundary import NotedAlarm, TaskBoundary
from temporal_threads.locks.protocol import VERSION, Address, encode
from temporal_threads.locks.protocol.address import is_rate_limit
from temporal_threads.locks.server.activities import PROBE_ACTIVITY, RECOVER_ACTIVITY
from temporal_threads.locks.server.observer import TableObserver
from temporal_threads.locks.server.services import HostServices
from temporal_threads.locks.server.watcher import RunId
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.custody import addressee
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
from temporal_threads.locks.table.policies import policy_for
from temporal_threads.locks.table.policies.pool import PoolPolicy
from temporal_threads.locks.table.policies.rate import RatePolicy
from temporal_threads.locks.table.step import HistoryUse, LockStateMachine
from temporal_threads.locks.table.table import Table
from temporal_threads.proto.locks_pb2 import (
    Holders,
    Members,
    Notice,
    Release,
    Request,
    Start,
    State,
    TakeAnswers,
    Ticket,
)
from temporal_threads.runtime import wire
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import find_run
from temporal_threads.runtime.signals import read_or_ignore
from temporal_threads.runtime.skipped_time import time_is_skipped

# Reading a signal takes tens of microseconds, and an activation may take two seconds at most.
_SIGNALS_PER_ACTIVATION = 2_000
# To overtake a starter, another run has to start, recover, grant and be terminated.
_FRESH_LOOK_MS = 2_000
# This is the server's default limit for one run.
_MAX_UPDATES = 2_000
# A stock server can hold back a timer that is shorter than this, until this much time has passed.
_SHORTEST_PUNCTUAL_TIMER_MS = 1_000
# A timer that is on time gets this long to bring a workflow task, which saves the wake signal.
_WAKE_MARGIN_MS = 25


class _Lock:
    """One run of a lock's workflow. It does the I/O, and leaves every decision to the machine.

    It gets its table from its arguments or by recovery. Then it repeats three things until it rolls
    over or closes: read the signals, take a step, and carry out the effects.
    """

    # These are set by ``serve``.
    _namespace: str
    _resource: str
    _go_timeout_ms: int
    _start: Start
    _machine: LockStateMachine

    def __init__(self) -> None:
        self._run = find_run()
        self._host = HostServices.of_workflow()
        self._is_watched: bool | None = None
        """Whether the gate ``LOCK_WATCH`` is open, or None until it is asked."""
        self._gates_asked: Counter[ReplayGate] = Counter()
        self._open_gates: set[ReplayGate] = set()
        self._boundary = self._run.part(TaskBoundary)
        self._inbox: deque[tuple[int, str, Sequence[RawValue]]] = deque()
        """Unread signals, each with its number among the signals in the history."""
        self._reports: deque[tuple[int, str, Sequence[RawValue]]] = deque()
        """Unread reports. They are read first, as an earlier signal could make the lock move on."""
        self._reads_reports = False
        self._has_status = False
        """False while the run recovers, and until it has read the signals that came meanwhile."""
        self._step_needed = False
        self._reset_pending = self._was_reset = False
        self._updates_accepted = self._updates_waiting = 0
        self._cancel_wake: Callable[[], object] = lambda: None
        self._alarm = NotedAlarm(self._run, self._request_step)
        compat.on_reset(self._on_reset)

    @workflow.signal(dynamic=True)
    def on_signal(self, name: str, args: Sequence[RawValue]) -> None:
        inbox = self._reports if name == protocol.REPORT_SIGNAL else self._inbox
        inbox.append((self._run.signals_received, name, args))

    @workflow.query(name=protocol.STATUS_QUERY)
    def status(self) -> RawValue:
        return encode(self._machine.table.state() if self._has_status else State(version=VERSION))

    @workflow.query(name=protocol.REFUSED_MEMBERS_QUERY)
    def refused_members(self, asked: RawValue) -> RawValue:
        if not self._has_status or self._inbox:
            return encode(Members())
        policy, members = self._machine.table.policy, wire.decode(asked, Members).members
        if not isinstance(policy, PoolPolicy):
            return encode(Members(version=VERSION))
        refused, unknown = policy.refused(members), policy.unknown(members)
        return encode(Members(version=VERSION, members=refused, unknown=unknown))

    @workflow.update(name=protocol.TAKE_UPDATE)
    async def take_tokens(self, sent: RawValue) -> RawValue:
        """Answer a process's ``Takes`` at once, as the server keeps only ten updates open."""
        self._updates_accepted += 1
        self._updates_waiting += 1
        await workflow.wait_condition(lambda: self._has_status)
        self._updates_waiting -= 1
        self._request_step()
        withdrawals, tickets = protocol.read_takes(sent)
        if self._was_reset:
            # A reset repeats old updates that nobody waits for. The next run follows at once.
            return encode(TakeAnswers(notices=[Notice(kind=Notice.WAITING) for _ in tickets]))
        policy, answers = self._machine.table.policy, TakeAnswers()
        assert isinstance(policy, RatePolicy)
        for withdrawal in withdrawals:
            self._machine.receive(withdrawal, _now())
        for ticket in tickets:
            self._machine.receive(ticket, _now())
            answers.notices.append(policy.answer(ticket))
        answers.bucket.CopyFrom(policy.bucket.summary())
        return encode(answers)

    @take_tokens.validator
    def check_takes(self, sent: RawValue) -> None:
        if not is_rate_limit(self._run.info.workflow_id):
            raise ApplicationError("this lock is not a rate limit")
        protocol.read_takes(sent)

    async def serve(self, args: Sequence[object]) -> RawValue:
        """Serve the lock until it is idle, and give its ``FreePermits`` for the next run."""
        self._start, self._go_timeout_ms = protocol.read_start(args)
        self._namespace, self._resource = (str(arg) for arg in [*args, "", ""][:2])
        if self._start.HasField("state"):
            table = Table.resume(self._start.state, self._table_config(), policy_for)
            if not self._run.info.raw_memo and time_is_skipped():
                # The time-skipping server drops the memo at continue-as-new.
                self._carry_out(PublishValidity(table.validity()))
        else:
            self._start.looked &= not self._may_have_been_overtaken()
            table = await self._recover(self._start)
        self._set_gates(table)
        # A Go caller cannot state its timeout to a run that is open. So a run that has one Go
        # caller's timeout ends as soon as it is idle, as Go's own lock does.
        has_go_timeout = protocol.has_go_callers_timeout(args)
        self._machine = LockStateMachine(
            table,
            self._run.info.workflow_id,
            _new_id,
            _now(),
            closes_at_once=lambda: has_go_timeout and ReplayGate.LOCK_WORKFLOW.is_open(),
            waits_quietly=self._waits_quietly,
            skips_time=time_is_skipped,
        )
        while True:
            if self._reset_pending:
                await self._recover_from_reset()
            await self._read_inbox()
            if self._reset_pending:
                continue
            self._has_status = True
            if self._updates_waiting:
                # The step could end this run, so the updates are answered first.
                await workflow.wait_condition(
                    lambda: not self._updates_waiting or self._reset_pending
                )
                continue
            self._cancel_wake()
            effects = self._machine.step(_now(), self._history_use())
            self._run.part(TableObserver).lock_changed(self._machine.table, self._namespace)
            if self._host is not None:
                this_run = RunId(self._run.info.workflow_id, self._run.info.run_id)
                self._host.watcher.watch(this_run, self._machine.watched)
            for effect in effects:
                if isinstance(effect, CloseLock):
                    return encode(self._machine.table.state().free)
                self._carry_out(effect)
            if any(isinstance(each, StartMutexes | ProbeHolders | RecallLoan) for each in effects):
                self._keep_task_apart()
            await self._wait_for_event()

    def _set_gates(self, table: Table) -> None:
        table.takes_tokens_from_clock = partial(self._passes_by_now, ReplayGate.LOCK_TOKENS)
        table.has_spare_room = ReplayGate.LOCK_SPARE_ROOM.is_open

    def _waits_quietly(self) -> bool:
        # A run that finds this gate closed fills its history with probes, and so soon rolls over.
        if self._is_watched is None:
            self._is_watched = self._passes(ReplayGate.LOCK_WATCH.value)
        return self._is_watched

    def _passes_by_now(self, gate: ReplayGate) -> bool:
        """A pool's run can last for months, so each call has its own gate until one is open."""
        if gate not in self._open_gates:
            asked = self._gates_asked[gate]
            self._gates_asked[gate] += 1
            if self._passes(f"{gate.value}.{asked}" if asked else gate.value):
                self._open_gates.add(gate)
        return gate in self._open_gates

    def _passes(self, gate: str) -> bool:
        """Ask, only once, a gate that every busy lock meets. It stays closed beside an older host.

        That host could not replay a run that has passed the gate, and may be the only one left.
        """
        is_live = not workflow.unsafe.is_replaying()
        beside_older = is_live and self._host is not None and self._host.older_host_polls
        return not beside_older and workflow.patched(gate)

    def _table_config(self) -> TableConfig:
        config, payload_bytes = (
            TableConfig.of(self._run.settings.tuning),
            self._start.limits.payload_bytes,
        )
        if payload_bytes and ReplayGate.LOCK_WORKFLOW.is_open():
            return config.within_payload(payload_bytes)
        return config

    # Recovery.

    def _may_have_been_overtaken(self) -> bool:
        """Say whether the starter stalled for long enough that another run could come and go."""
        began_ms = self._run.info.workflow_start_time.timestamp() * 1000
        return 0 < self._start.looked_after_ms < began_ms - _FRESH_LOOK_MS

    def _on_reset(self) -> None:
        self._reset_pending = self._was_reset = True
        self._has_status = False
        self._request_step()

    async def _recover_from_reset(self) -> None:
        self._reset_pending = False
        await workflow.wait_condition(lambda: not self._machine.activity_running)
        start = Start(version=VERSION, pool=self._start.state.pool, was_reset=True)
        table = await self._recover(start)
        self._set_gates(table)
        self._machine.replace_after_reset(table)

    async def _recover(self, start: Start) -> Table:
        found = await workflow.execute_local_activity(
            RECOVER_ACTIVITY,
            encode(start),
            result_type=RawValue,
            start_to_close_timeout=timedelta(minutes=2),
            retry_policy=RetryPolicy(
                timedelta(milliseconds=100), maximum_interval=timedelta(seconds=5)
            ),
        )
        self._start = protocol.decode(found, Start)
        state = self._start.state
        # Tokens start from the time in microseconds, so they rise even if no history was found.
        state.next_token = max(state.next_token, workflow.time_ns() // 1000)
        return Table.inherit(state, self._table_config(), policy_for, _now())

    # The inputs of a step.

    def _request_step(self) -> None:
        self._step_needed = True

    async def _wait_for_event(self) -> None:
        self._step_needed = False
        # The plugin's count includes wake signals, which never reach the inbox.
        signals = self._run.signals_received
        await workflow.wait_condition(
            lambda: self._step_needed or self._run.signals_received > signals
        )

    async def _read_inbox(self) -> None:
        read = 0
        while (self._reports or self._inbox) and not self._reset_pending:
            number, name, args = (self._reports or self._inbox).popleft()
            if number <= self._start.copied_signals:
                # A reset copied this signal from an earlier run, so recovery has applied it.
                continue
            parse = partial(protocol.read_signal, name, args, self._go_timeout_ms)
            message = read_or_ignore(name, parse) if self._heeds(name, number) else None
            outlived = self._machine.table.outlives_go_timeout(message, _now())
            if outlived and ReplayGate.LOCK_WORKFLOW.is_open():
                self._go_timeout_ms = protocol.DEFAULT_GO_TIMEOUT_MS
                message = protocol.read_signal(name, args, self._go_timeout_ms)
            self._machine.receive(message, _now())
            if message is not None:
                read += 1
                if read % _SIGNALS_PER_ACTIVATION == 0:
                    await asyncio.sleep(0.001)

    def _heeds(self, name: str, number: int) -> bool:
        """Say whether to act on a signal. A host of the first release ignores some."""
        if name == protocol.CLOSED_SIGNAL:
            return bool(self._is_watched)
        return name != protocol.REPORT_SIGNAL or self._can_read_report(number)

    def _can_read_report(self, number: int) -> bool:
        """Say whether to act on a report, which a host of the first release would have ignored.

        A gate that is closed stays closed, and a lock's run can last for days. So each report has a
        gate of its own until one is open, and a run heeds reports as soon as its host is upgraded.
        """
        if not self._reads_reports:
            self._reads_reports = workflow.patched(f"{ReplayGate.LOCK_WORKFLOW.value}.{number}")
        return self._reads_reports

    def _history_use(self) -> HistoryUse:
        info, limits = self._run.info, self._start.limits
        share = max(
            info.get_current_history_length() / limits.history_events,
            info.get_current_history_size() / limits.history_bytes,
            self._run.signals_received / limits.signals,
            self._updates_accepted / _MAX_UPDATES,
        )
        return HistoryUse(share, info.is_continue_as_new_suggested())

    # The effects of a step.

    def _carry_out(self, effect: LockEffect) -> None:
        match effect:
            case PublishValidity(validity):
                workflow.upsert_memo({protocol.VALIDITY_MEMO: encode(validity)})
            case SignalMutexes(messages):
                self._signal_mutexes(messages)
            case StartMutexes(messages):
                deliveries = [self._delivery_to_mutex(message) for message in messages]
                self._run.spawn_system_task(self._deliver(deliveries))
            case SendNotices(notices):
                self._send_notices(notices)
            case ProbeHolders(holders):
                self._run.spawn_system_task(self._probe(holders))
            case RecallLoan(pool_id, recall):
                delivery = delivery_of(Address.of(pool_id, self._namespace), recall, pool_id)
                self._run.spawn_system_task(self._deliver([delivery]))
            case SetTimer(at_ms):
                self._alarm.ring_by(at_ms / 1000)
                self._wake_if_timer_is_late(at_ms - _now())
            case RollOver(state, validity):
                start = Start(version=state.version, state=state, limits=self._start.limits)
                names = self._namespace, self._resource
                workflow.continue_as_new(
                    args=protocol.start_args(*names, start, self._go_timeout_ms),
                    memo={protocol.VALIDITY_MEMO: encode(validity)},
                )

    def _wake_if_timer_is_late(self, in_ms: int) -> None:
        """A rate limit whose timers are late would grant only one burst in a second."""
        is_rate = is_rate_limit(self._run.info.workflow_id)
        if is_rate and in_ms < _SHORTEST_PUNCTUAL_TIMER_MS and not time_is_skipped():
            seconds = (in_ms + _WAKE_MARGIN_MS) / 1000
            self._cancel_wake = self._run.settings.waker.wake_own_run_after(seconds)

    def _keep_task_apart(self) -> None:
        self._boundary.keep(partial(self._passes_by_now, ReplayGate.TASK_BOUNDARY))

    def _send_notices(self, notices: list[Notice]) -> None:
        for notice in notices:
            self._run.spawn_system_task(self._send_notice(notice))

    async def _send_notice(self, notice: Notice) -> None:
        arrived = await self._run.settings.waker.send(
            notice.workflow_id,
            protocol.signal_for(notice),
            run_id=addressee(notice) or None,
            # A Go caller, whose notice has no ID, does not know the wake signal.
            hurry=bool(notice.id),
        )
        self._machine.notice_sent(notice, _now(), arrived=arrived)
        self._request_step()

    def _signal_mutexes(self, messages: list[MutexMessage]) -> None:
        for message in messages:
            self._run.spawn_system_task(self._signal_mutex(message))

    async def _signal_mutex(self, outgoing: MutexMessage) -> None:
        envelope = protocol.signal_for(outgoing.message, self._run.info.workflow_id)
        sending = self._run.settings.waker.send(outgoing.mutex_id, envelope, hurry=True)
        arrived = await self._boundary.follow_signal(sending)
        self._machine.mutex_message_sent(outgoing, arrived=arrived)
        self._request_step()

    def _delivery_to_mutex(self, outgoing: MutexMessage) -> Delivery:
        mutex_id, message, member = outgoing
        assert isinstance(message, Request | Release)
        return delivery_of(Address("mutex", self._namespace, member), message, mutex_id)

    async def _deliver(self, deliveries: list[Delivery]) -> None:
        refusals = await deliver_from_workflow(deliveries, self._keep_task_apart)
        for delivery, refusal in zip(deliveries, refusals, strict=True):
            if refusal:
                workflow.logger.warning(
                    "Lock %r takes no signal now: %s", delivery.lock_id, refusal
                )
        self._machine.activity_finished(_now())
        self._request_step()

    async def _probe(self, holders: list[Ticket]) -> None:
        closed = await _find_closed(holders)
        tokens = [ticket.token for ticket in closed if ticket.token]
        places = [ticket.place for ticket in closed if not ticket.token]
        self._machine.activity_finished(_now(), tokens, places)
        self._request_step()


async def _find_closed(holders: list[Ticket]) -> Sequence[Ticket]:
    """Give the holders whose runs have closed. A failure gives none, and a later probe retries."""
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
        return []
    return wire.decode(closed, Holders).holders


def _now() -> int:
    return workflow.time_ns() // 1_000_000


def _new_id() -> str:
    return workflow.uuid4().hex


# The same workflow is registered under each type name that Go callers start. It is library code
# that keeps no global state, so a sandbox would only slow it down.
@workflow.defn(name=protocol.WORKFLOW_TYPE, sandboxed=False)
class MutexWorkflow(_Lock):
    """The lock workflow, under the type name that our own callers start too."""

    @workflow.run
    async def run(self, *args: object) -> RawValue:
        return await self.serve(args)


@workflow.defn(name="mutexWorkflow", sandboxed=False)
class LowerCaseMutexWorkflow(_Lock):
    """The lock workflow, for Go callers that start it as ``mutexWorkflow``."""

    @workflow.run
    async def run(self, *args: object) -> RawValue:
        return await self.serve(args)


@workflow.defn(name="perf.mutex-lock", sandboxed=False)
class PerfMutexWorkflow(_Lock):
    """The lock workflow, for Go callers that start it as ``perf.mutex-lock``."""

    @workflow.run
    async def run(self, *args: object) -> RawValue:
        return await self.serve(args)


LOCK_WORKFLOWS = (MutexWorkflow, LowerCaseMutexWorkflow, PerfMutexWorkflow)
