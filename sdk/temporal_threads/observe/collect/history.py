"""Turning one run's history into bars on the lanes of its threads. This needs no worker."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from google.protobuf.message import Message
from temporalio.api.common.v1 import Header
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.history.v1 import ActivityTaskStartedEventAttributes, HistoryEvent
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import WorkflowExecutionDescription
from temporalio.common import RawValue
from temporalio.converter import SerializationContext

from temporal_threads import compat
from temporal_threads.client import events
from temporal_threads.errors import ThreadInfo
from temporal_threads.locks import protocol
from temporal_threads.locks.in_workflow.attachment import LEASES_HEADER
from temporal_threads.observe import labels
from temporal_threads.observe.collect.queries import RunQuerier, activity_context, status_of
from temporal_threads.observe.lanes import Bar, Lane, Section
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.proto.locks_pb2 import Custody, Notice, Release
from temporal_threads.proto.threads_pb2 import Caller, ThreadStart
from temporal_threads.runtime import wire
from temporal_threads.runtime.text import clip
from temporal_threads.threads.tree import ENTRYPOINT, THREAD_HEADER

M = TypeVar("M", bound=Message)

_START_EVENT_ID = 1
_THREAD_PATH = re.compile(r"\d+(\.\d+)*")
_OUTCOMES = ("completed", "failed", "timed_out", "canceled", "terminated")


@dataclass(frozen=True)
class LinkedRun:
    """A run that a history leads to. ``is_thread`` says whether it runs a child-workflow thread."""

    workflow_id: str
    run_id: str
    is_thread: bool


class HistoryReader:
    """Reads one run's history, and adds its activities, timers and children to ``section``.

    Call ``read`` once. The public attributes then hold what else the history showed.
    """

    def __init__(
        self, querier: RunQuerier, run: WorkflowExecutionDescription, section: Section
    ) -> None:
        self._querier = querier
        self._run = run
        self._section = section
        self.run_thread = ENTRYPOINT
        """The thread that the run method is, which gets each bar that names no other thread."""
        self.children: list[LinkedRun] = []
        self.next_run_id = ""
        """The run that this one continued as or was retried as, if there is one."""
        self.holds: list[tuple[ThreadInfo, Bar]] = []
        """The run's lock holds. A grant names no thread, so each goes to the first that used it."""
        # These two are keyed by the ID of the event that began the bar or lane.
        self._open: dict[int, Bar | Lane] = {}
        self._contexts: dict[int, str | SerializationContext] = {}
        self._scheduled_event_ids: dict[str, int] = {}
        self._holds_by_request: dict[str, Bar] = {}
        self._lease_users: dict[tuple[str, int], ThreadInfo] = {}

    async def read(self) -> None:
        run = self._run
        handle = self._querier.client.get_workflow_handle(run.id, run_id=run.run_id)
        async for event in handle.fetch_history_events():
            await self._read_event(event)
        await self._read_pending_activities()
        for bar in self._holds_by_request.values():
            holder = self._lease_users.get((bar.lock_id, bar.token), self.run_thread)
            self.holds.append((holder, bar))
        if run.close_time is not None:
            for each in (*self._open.values(), *self._holds_by_request.values()):
                if not each.ended:
                    _close(each, run.close_time.timestamp(), "left open")

    async def _read_event(self, event: HistoryEvent) -> None:
        match kind := events.kind_of(event):
            case "workflow_execution_started":
                await self._read_run_start(event)
            case "activity_task_scheduled":
                await self._read_scheduled_activity(event)
            case "activity_task_started":
                started = event.activity_task_started_event_attributes
                await self._note_attempt(started.scheduled_event_id, _time_of(event), started)
            case "marker_recorded":
                await self._read_local_activity(event)
            case "timer_started":
                await self._read_timer(event)
            case "timer_fired" | "timer_canceled":
                if timer := self._open.pop(events.started_event_id(event), None):
                    _close(timer, _time_of(event), kind.removeprefix("timer_"))
            case "start_child_workflow_execution_initiated":
                await self._read_initiated_child(event)
            case "child_workflow_execution_started":
                child = event.child_workflow_execution_started_event_attributes.workflow_execution
                is_thread = isinstance(self._open[events.initiated_event_id(event)], Lane)
                self.children.append(LinkedRun(child.workflow_id, child.run_id, is_thread))
            case "start_child_workflow_execution_failed":
                await self._end(events.initiated_event_id(event), event, "failed")
            case "workflow_execution_signaled" | "signal_external_workflow_execution_initiated":
                # A signal may have the name of a lock message and other contents, because a
                # workflow may use those names for a lock of its own.
                with suppress(ValueError, IndexError, protocol.NewerProtocolError):
                    self._read_lock_signal(event)
            case _:
                await self._read_outcome(event, kind)

    async def _read_outcome(self, event: HistoryEvent, kind: str) -> None:
        """Read the end of an activity, of a child or of the run. Other events are ignored."""
        if (outcome := kind.removeprefix("activity_task_")) in _OUTCOMES:
            await self._end(events.scheduled_event_id(event), event, outcome)
        elif (outcome := kind.removeprefix("child_workflow_execution_")) in _OUTCOMES:
            await self._end(events.initiated_event_id(event), event, outcome)
        elif kind in events.CLOSING_KINDS:
            self.next_run_id = events.next_run_id(event)
            if _START_EVENT_ID in self._open:
                await self._end(_START_EVENT_ID, event, status_of(self._run))

    async def _read_run_start(self, event: HistoryEvent) -> None:
        header = event.workflow_execution_started_event_attributes.header
        if self._run.parent_id and (
            thread := await self._thread_in(header, ThreadStart, self._run.id)
        ):
            self.run_thread = thread
        lane = self._section.lane(self.run_thread)
        # The lane of a child-workflow thread already has its times from the parent's history.
        if not lane.began:
            lane.began, lane.status = _time_of(event), "running"
            self._open[_START_EVENT_ID], self._contexts[_START_EVENT_ID] = lane, self._run.id

    async def _read_scheduled_activity(self, event: HistoryEvent) -> None:
        activity = event.activity_task_scheduled_event_attributes
        name = activity.activity_type.name
        context = activity_context(self._run, activity.activity_id, name, activity.task_queue.name)
        thread, own = await self._summary(event, context)
        thread = thread or await self._thread_in(activity.header, Caller, context)
        bar = Bar("activity", clip(name), _time_of(event), started=0, details=[own] if own else [])
        self._add(event, thread, bar, context)
        self._scheduled_event_ids[activity.activity_id] = event.event_id
        for lease in (_header(activity.header, LEASES_HEADER, Leases) or Leases()).leases:
            self._lease_users.setdefault(
                (lease.mutex_id or lease.lock_id, lease.token), thread or self.run_thread
            )

    async def _note_attempt(
        self,
        event_id: int,
        at: float,
        attempt: ActivityTaskStartedEventAttributes | PendingActivityInfo,
    ) -> None:
        """Record when an activity's last attempt started, and why the one before it failed."""
        bar = self._open[event_id]
        assert isinstance(bar, Bar)
        bar.started = at
        if attempt.attempt > 1:
            failure = await self._querier.failure(self._contexts[event_id], attempt.last_failure)
            bar.details.append(f"Attempt {attempt.attempt}, after {failure}")

    async def _read_pending_activities(self) -> None:
        """Read the starts of open activities, which the history gets only when they end."""
        for pending in self._run.raw_description.pending_activities:
            if (event_id := self._scheduled_event_ids.get(pending.activity_id, 0)) in self._open:
                queued = pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
                at = 0 if queued else pending.last_started_time.ToMicroseconds() / 1e6
                await self._note_attempt(event_id, at, pending)

    async def _read_local_activity(self, event: HistoryEvent) -> None:
        """Draw the marker of one of the user's local activities. Other markers are ignored."""
        name = compat.local_activity_type(event)
        if name is None or name.startswith("temporal-threads."):
            return
        context = replace(activity_context(self._run, "", name, ""), is_local=True)
        thread, own = await self._summary(event, context)
        details = [own] if own else []
        details.append("A local activity, of which only the end is recorded")
        bar = Bar("activity", clip(name), _time_of(event), details=details)
        self._add(event, thread, bar, context)
        outcome = "completed" if events.failure_of(event) is None else "failed"
        await self._end(event.event_id, event, outcome)

    async def _read_timer(self, event: HistoryEvent) -> None:
        thread, own = await self._summary(event, self._run.id)
        if thread is not None or own != labels.HOUSEKEEPING:
            length = event.timer_started_event_attributes.start_to_fire_timeout
            label = own or labels.timer(length.ToMilliseconds() / 1000)
            self._add(event, thread, Bar("timer", label, _time_of(event)), "")

    async def _read_initiated_child(self, event: HistoryEvent) -> None:
        """Open a lane for a child-workflow thread, or a bar for an ordinary child workflow."""
        child = event.start_child_workflow_execution_initiated_event_attributes
        where = f"Child workflow {child.workflow_id}"
        if thread := await self._thread_in(child.header, ThreadStart, child.workflow_id):
            lane = self._section.lane(thread)
            if not lane.began:
                lane.began = _time_of(event)
                lane.details.append(where)
            # An operator's retry starts a second child for a lane that has ended.
            lane.ended, lane.status, lane.failure = 0, "running", ""
            self._open[event.event_id], self._contexts[event.event_id] = lane, child.workflow_id
        else:
            thread, own = await self._summary(event, child.workflow_id)
            details = [where, own] if own else [where]
            bar = Bar("child", clip(child.workflow_type.name), _time_of(event), details=details)
            self._add(event, thread, bar, child.workflow_id)

    def _read_lock_signal(self, event: HistoryEvent) -> None:
        """Open a hold at a grant, or if it was carried here. End it as the lease leaves the run."""
        signal = (
            event.workflow_execution_signaled_event_attributes
            if event.HasField("workflow_execution_signaled_event_attributes")
            else event.signal_external_workflow_execution_initiated_event_attributes
        )
        name, args, at = signal.signal_name, signal.input.payloads, _time_of(event)
        if name in (protocol.ACQUIRE_LOCK_SIGNAL_NAME, protocol.NOTICE_SIGNAL):
            notice = protocol.decode(args[-1], Notice)
            # A rate limit's grant has no token, and is not held.
            if notice.kind == Notice.GRANTED and notice.token:
                lock_id = notice.mutex_id or notice.lock_id
                bar = Bar("hold", "", at, lock_id=lock_id, token=notice.token)
                self._holds_by_request.setdefault(notice.id, bar)
            elif notice.kind == Notice.REVOKED:
                self._end_hold(notice.id, at, "lost")
        elif name == protocol.CUSTODY_SIGNAL:
            custody = protocol.decode(args[0], Custody)
            sent = event.signal_external_workflow_execution_initiated_event_attributes
            if custody.stage == Custody.HANDED_OVER:
                self._end_hold(custody.id, at, "carried")
            elif lock_id := sent.workflow_execution.workflow_id:
                bar = Bar("hold", "", at, lock_id=custody.mutex_id or lock_id, token=custody.token)
                self._holds_by_request.setdefault(custody.id, bar)
        elif name == protocol.RELEASE_SIGNAL:
            self._end_hold(protocol.decode(args[0], Release).id, at, "released")

    def _end_hold(self, request_id: str, at: float, outcome: str) -> None:
        if (bar := self._holds_by_request.get(request_id)) and not bar.ended:
            _close(bar, at, outcome)

    def _add(
        self,
        event: HistoryEvent,
        thread: ThreadInfo | None,
        bar: Bar,
        context: str | SerializationContext,
    ) -> None:
        """Open ``bar`` on the thread's lane. ``context`` is for decoding its failure later."""
        self._section.lane(thread or self.run_thread).bars.append(bar)
        self._open[event.event_id], self._contexts[event.event_id] = bar, context

    async def _end(self, began_event_id: int, event: HistoryEvent, outcome: str) -> None:
        """End an open bar or lane at ``event``, with the failure that the event records."""
        ended = self._open.pop(began_event_id)
        _close(ended, _time_of(event), outcome)
        if (failure := events.failure_of(event)) is not None:
            ended.failure = await self._querier.failure(self._contexts[began_event_id], failure)

    async def _thread_in(
        self, header: Header, kind: type[Caller | ThreadStart], context: str | SerializationContext
    ) -> ThreadInfo | None:
        """Return the thread that a header names, unless it names none or its path is malformed."""
        if (payload := header.fields.get(THREAD_HEADER)) is None:
            return None
        found = _header(header, THREAD_HEADER, kind)
        if found is None or not found.path:
            # An earlier version let the codec and external storage have this header. If this
            # client lacks them, the bar can be drawn without its thread.
            with suppress(Exception):
                (raw,) = await self._querier.converter(context).decode([payload], [RawValue])
                found = wire.decode(raw, kind)
        if found is None or not _THREAD_PATH.fullmatch(found.path):
            return None
        return ThreadInfo.at(found.path, found.name)

    async def _summary(
        self, event: HistoryEvent, context: str | SerializationContext
    ) -> tuple[ThreadInfo | None, str]:
        """Return the thread that the event's summary names, and the user's part of the summary."""
        if not event.user_metadata.HasField("summary"):
            return None, ""
        try:
            (text,) = await self._querier.converter(context).decode([event.user_metadata.summary])
            return labels.read_summary(clip(text, 400))
        except Exception:
            # The summary needs a codec that this client lacks. The bar can be drawn without it.
            return None, ""


def _time_of(event: HistoryEvent) -> float:
    return event.event_time.ToMicroseconds() / 1e6


def _header(header: Header, name: str, kind: type[M]) -> M | None:
    """Decode one field of a header. Return None if it is absent, or if a codec has encoded it."""
    with suppress(ValueError):
        return wire.header(header.fields, name, kind)
    return None


def _close(ended: Bar | Lane, at: float, outcome: str) -> None:
    ended.ended, outcome = at, outcome.replace("canceled", "cancelled")
    if isinstance(ended, Bar):
        ended.outcome = outcome
    else:
        ended.status = outcome
