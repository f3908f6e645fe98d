"""Drawing one run's history on its threads' lanes. This needs no worker."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from google.protobuf.message import Message
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowExecutionDescription
from temporalio.converter import SerializationContext

from temporal_threads import compat
from temporal_threads.errors import ThreadInfo
from temporal_threads.locks import protocol
from temporal_threads.locks.in_workflow.holds import LEASES_HEADER
from temporal_threads.observe import labels
from temporal_threads.observe.code import clip
from temporal_threads.observe.collect.asking import Asker, activity_context, status_of
from temporal_threads.observe.lanes import Bar, Lane, Section
from temporal_threads.proto.locks_pb2 import Leases, Notice, Release
from temporal_threads.proto.threads_pb2 import Caller, ThreadStart
from temporal_threads.runtime import wire
from temporal_threads.threads.tree import ENTRYPOINT, THREAD_HEADER

M = TypeVar("M", bound=Message)

_ENDS = ("completed", "failed", "timed_out", "canceled", "terminated")


@dataclass(frozen=True)
class Child:
    workflow_id: str
    run_id: str
    is_thread: bool


class HistoryReader:
    def __init__(self, asker: Asker, run: WorkflowExecutionDescription, section: Section) -> None:
        self._asker = asker
        self._run = run
        self._section = section
        self.top = ENTRYPOINT
        self.children: list[Child] = []
        self.next_run_id = ""
        """The run that it continued as, or was retried as."""
        self.holds: list[tuple[ThreadInfo, Bar]] = []
        """As far as the history tells, which does not name a lease's thread."""
        self._open: dict[int, Bar | Lane] = {}
        self._contexts: dict[int, str | SerializationContext] = {}
        self._activities: dict[str, int] = {}
        self._leases: dict[str, Bar] = {}
        self._users: dict[tuple[str, int], ThreadInfo] = {}

    async def read(self) -> None:
        run = self._run
        handle = self._asker.client.get_workflow_handle(run.id, run_id=run.run_id)
        async for event in handle.fetch_history_events():
            if field := event.WhichOneof("attributes"):
                await self._read(
                    event, field.removesuffix("_event_attributes"), getattr(event, field)
                )
        await self._read_pending()
        for bar in self._leases.values():
            self.holds.append((self._users.get((bar.lock_id, bar.token), self.top), bar))
        if run.close_time is not None:
            for each in (*self._open.values(), *self._leases.values()):
                if not each.ended:
                    _close(each, run.close_time.timestamp(), "left open")

    async def _read(self, event: HistoryEvent, kind: str, about: Any) -> None:
        at = event.event_time.ToMicroseconds() / 1e6
        match kind:
            case "workflow_execution_started":
                self._begin(about, at)
            case "activity_task_scheduled":
                await self._schedule(event, about, at)
            case "activity_task_started":
                await self._start(about.scheduled_event_id, at, about)
            case "marker_recorded":
                await self._mark(event, about, at)
            case "timer_started":
                await self._set_timer(event, about, at)
            case "timer_fired" | "timer_canceled" if about.started_event_id in self._open:
                _close(self._open.pop(about.started_event_id), at, kind.removeprefix("timer_"))
            case "start_child_workflow_execution_initiated":
                await self._initiate(event, about, at)
            case "child_workflow_execution_started":
                child = about.workflow_execution
                is_thread = isinstance(self._open[about.initiated_event_id], Lane)
                self.children.append(Child(child.workflow_id, child.run_id, is_thread))
            case "start_child_workflow_execution_failed":
                await self._end(about.initiated_event_id, at, "failed", about)
            case "workflow_execution_signaled" | "signal_external_workflow_execution_initiated":
                # A workflow may use these names for a lock of its own.
                with suppress(ValueError, IndexError, protocol.NewerProtocolError):
                    self._read_signal(about, at)
            case _:
                await self._read_end(kind, about, at)

    async def _read_end(self, kind: str, about: Any, at: float) -> None:
        if (end := kind.removeprefix("activity_task_")) in _ENDS:
            await self._end(about.scheduled_event_id, at, end, about)
        elif (end := kind.removeprefix("child_workflow_execution_")) in _ENDS:
            await self._end(about.initiated_event_id, at, end, about)
        elif kind.removeprefix("workflow_execution_") in (*_ENDS, "continued_as_new"):
            self.next_run_id = getattr(about, "new_execution_run_id", "")
            if 1 in self._open:
                await self._end(1, at, status_of(self._run), about)

    def _begin(self, about: Any, at: float) -> None:
        if self._run.parent_id and (start := _header(about, THREAD_HEADER, ThreadStart)):
            self.top = ThreadInfo.at(start.path, start.name)
        lane = self._section.lane(self.top)
        # A child-workflow thread's life is its parent's to tell.
        if not lane.began:
            lane.began, lane.status = at, "running"
            self._open[1], self._contexts[1] = lane, self._run.id

    async def _schedule(self, event: HistoryEvent, about: Any, at: float) -> None:
        name = about.activity_type.name
        context = activity_context(self._run, about.activity_id, name, about.task_queue.name)
        thread, own = await self._summary(event, context)
        if thread is None and (caller := _header(about, THREAD_HEADER, Caller)):
            thread = ThreadInfo.at(caller.path, caller.name)
        bar = Bar("activity", clip(name), at, started=0, details=[own] * bool(own))
        self._add(event, thread, bar, context)
        self._activities[about.activity_id] = event.event_id
        for lease in (_header(about, LEASES_HEADER, Leases) or Leases()).leases:
            self._users.setdefault(
                (lease.mutex_id or lease.lock_id, lease.token), thread or self.top
            )

    async def _start(self, event_id: int, at: float, attempt: Any) -> None:
        bar = self._open[event_id]
        assert isinstance(bar, Bar)
        bar.started = at
        if attempt.attempt > 1:
            failure = await self._asker.failure(self._contexts[event_id], attempt.last_failure)
            bar.details.append(f"Attempt {attempt.attempt}, after {failure}")

    async def _read_pending(self) -> None:
        """An activity's start enters the history only with its end."""
        for pending in self._run.raw_description.pending_activities:
            if (event_id := self._activities.get(pending.activity_id, 0)) in self._open:
                queued = pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
                at = 0 if queued else pending.last_started_time.ToMicroseconds() / 1e6
                await self._start(event_id, at, pending)

    async def _mark(self, event: HistoryEvent, about: Any, at: float) -> None:
        name = compat.local_activity_type(event)
        if name is None or name.startswith("temporal-threads."):
            return
        context = replace(activity_context(self._run, "", name, ""), is_local=True)
        thread, own = await self._summary(event, context)
        details = [*[own] * bool(own), "A local activity, of which only the end is recorded"]
        self._add(event, thread, Bar("activity", clip(name), at, details=details), context)
        await self._end(
            event.event_id, at, "failed" if about.HasField("failure") else "completed", about
        )

    async def _set_timer(self, event: HistoryEvent, about: Any, at: float) -> None:
        thread, own = await self._summary(event, self._run.id)
        if thread is not None or own != labels.HOUSEKEEPING:
            seconds = about.start_to_fire_timeout.ToMilliseconds() / 1000
            self._add(event, thread, Bar("timer", own or labels.timer(seconds), at), "")

    async def _initiate(self, event: HistoryEvent, about: Any, at: float) -> None:
        where = f"Child workflow {about.workflow_id}"
        if start := _header(about, THREAD_HEADER, ThreadStart):
            lane = self._section.lane(ThreadInfo.at(start.path, start.name))
            lane.began, lane.status = at, "running"
            lane.details.append(where)
            self._open[event.event_id], self._contexts[event.event_id] = lane, about.workflow_id
        else:
            thread, own = await self._summary(event, about.workflow_id)
            bar = Bar(
                "child", clip(about.workflow_type.name), at, details=[where, *[own] * bool(own)]
            )
            self._add(event, thread, bar, about.workflow_id)

    def _read_signal(self, about: Any, at: float) -> None:
        name, args = about.signal_name, about.input.payloads
        if name in (protocol.ACQUIRE_LOCK_SIGNAL_NAME, protocol.NOTICE_SIGNAL):
            notice = protocol.decode(args[-1], Notice)
            if notice.kind == Notice.GRANTED:
                lock_id = notice.mutex_id or notice.lock_id
                bar = Bar("hold", "", at, lock_id=lock_id, token=notice.token)
                self._leases.setdefault(notice.id, bar)
            elif notice.kind == Notice.REVOKED:
                self._end_lease(notice.id, at, "lost")
        elif name == protocol.RELEASE_SIGNAL:
            self._end_lease(protocol.decode(args[0], Release).id, at, "released")

    def _end_lease(self, request_id: str, at: float, outcome: str) -> None:
        if (bar := self._leases.get(request_id)) and not bar.ended:
            _close(bar, at, outcome)

    def _add(
        self,
        event: HistoryEvent,
        thread: ThreadInfo | None,
        bar: Bar,
        context: str | SerializationContext,
    ) -> None:
        self._section.lane(thread or self.top).bars.append(bar)
        self._open[event.event_id], self._contexts[event.event_id] = bar, context

    async def _end(self, event_id: int, at: float, outcome: str, about: Any) -> None:
        ended = self._open.pop(event_id)
        _close(ended, at, outcome)
        if hasattr(about, "failure") and about.HasField("failure"):
            ended.failure = await self._asker.failure(self._contexts[event_id], about.failure)

    async def _summary(
        self, event: HistoryEvent, context: str | SerializationContext
    ) -> tuple[ThreadInfo | None, str]:
        if not event.user_metadata.HasField("summary"):
            return None, ""
        try:
            (text,) = await self._asker.converter(context).decode([event.user_metadata.summary])
            return labels.read_summary(clip(text, 400))
        except Exception:
            # It needs a codec that this client lacks, and the bar can do without.
            return None, ""


def _header(about: Any, name: str, kind: type[M]) -> M | None:
    """None too if a codec that the client applies to headers has made it unreadable."""
    with suppress(ValueError):
        return wire.header(about.header.fields, name, kind)
    return None


def _close(ended: Bar | Lane, at: float, outcome: str) -> None:
    ended.ended, outcome = at, outcome.replace("canceled", "cancelled")
    if isinstance(ended, Bar):
        ended.outcome = outcome
    else:
        ended.status = outcome
