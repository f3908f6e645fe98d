"""Collecting a timeline from the histories of runs, and from the journals of those that answer."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from temporalio.client import WorkflowExecutionDescription

from temporal_threads.client.lookup import describe
from temporal_threads.errors import ThreadInfo
from temporal_threads.observe.collect.history import HistoryReader, LinkedRun
from temporal_threads.observe.collect.queries import (
    CONCURRENT_CALLS,
    NoAnswerError,
    RunQuerier,
    status_of,
)
from temporal_threads.observe.grouping import path_key
from temporal_threads.observe.lanes import Bar, Lane, Section, Timeline
from temporal_threads.observe.user_code import location
from temporal_threads.proto import observe_pb2 as pb
from temporal_threads.threads.tree import ENTRYPOINT

_DRAWN_AS_BARS = ("lock", "activity", "timer", "child_workflow", "pause", "rescue", "more")
_MISSING_WITHOUT_JOURNAL = "Lock waits and the lives of in-workflow threads are missing"


async def gather_timeline(
    querier: RunQuerier, runs: Sequence[WorkflowExecutionDescription], *, max_workflows: int = 100
) -> Timeline:
    """Return the timeline of ``runs`` and of up to ``max_workflows`` of their descendants.

    Whatever cannot be read is mentioned in the timeline's notes.
    """
    collector = _TimelineCollector(querier, max_workflows, {run.run_id for run in runs})
    trees = await asyncio.gather(*map(collector.tree, runs))
    sections = [section for tree in trees for section in tree]
    for section in sections:
        section.lanes = dict(sorted(section.lanes.items(), key=lambda item: path_key(item[0])))
    if (locks := _lock_section(sections)).lanes:
        sections.insert(0, locks)
    return Timeline(", ".join(run.id for run in runs), time.time(), sections, collector.notes())


class _TimelineCollector:
    """Walks down from the requested runs, and counts what it has to leave out."""

    def __init__(self, querier: RunQuerier, workflows: int, requested_run_ids: set[str]) -> None:
        self._querier = querier
        self._workflows_left = workflows
        self._requested_run_ids = requested_run_ids
        self._slots = asyncio.Semaphore(CONCURRENT_CALLS)
        self._unanswered: dict[str, None] = {}
        self._unread = self._gone = self._threads_left_out = self._lock_bars_left_out = 0
        self._operator_bars_left_out = 0

    def notes(self) -> list[str]:
        counted = (
            (self._unread, "runs of child workflows were not read: raise --max-workflows"),
            (self._gone, "runs of child workflows are no longer on the server"),
            (self._threads_left_out, "threads are past what a run remembers or can report"),
            (self._lock_bars_left_out, "lock waits and holds are past what a run remembers"),
            (self._operator_bars_left_out, "waits for operators are past what a run remembers"),
        )
        unanswered = [
            f"{_MISSING_WITHOUT_JOURNAL}, as {reason}" for reason in list(self._unanswered)[:3]
        ]
        return unanswered + [f"{count:,} {text}" for count, text in counted if count]

    async def tree(
        self, run: WorkflowExecutionDescription, *, follow: bool = False
    ) -> list[Section]:
        """Return the run's section, followed by those of the ordinary child workflows below it.

        With ``follow``, the runs that continue or retry this one are included too.
        """
        section = Section(run.id, f"{run.workflow_type}, {status_of(run).replace('_', ' ')}")
        return [section, *await self._read(run, section, follow=follow)]

    async def _read(
        self, run: WorkflowExecutionDescription, section: Section, *, follow: bool
    ) -> list[Section]:
        """Draw one run on ``section``, and return the new sections of the runs that it leads to."""
        reader = HistoryReader(self._querier, run, section)
        async with self._slots:
            await reader.read()
        try:
            journal = await self._querier.journal(run)
        except NoAnswerError as error:
            self._unanswered[str(error)] = None
            journal = pb.JournalAnswer()
        self._threads_left_out += journal.threads_left_out
        self._lock_bars_left_out += journal.spells_left_out
        self._operator_bars_left_out += journal.operator_waits_left_out
        _draw_journal(journal, reader, run, section)
        children = reader.children
        if follow and reader.next_run_id:
            children = [
                LinkedRun(run.id, reader.next_run_id, reader.run_thread != ENTRYPOINT),
                *children,
            ]
        below = await asyncio.gather(*(self._visit(child, section) for child in children))
        return [each for sections in below for each in sections]

    async def _visit(self, child: LinkedRun, section: Section) -> list[Section]:
        """Read a linked run. A thread is drawn on ``section``, and any other gets its own."""
        if child.run_id in self._requested_run_ids and not child.is_thread:
            return []
        if not self._workflows_left:
            self._unread += 1
            return []
        self._workflows_left -= 1
        async with self._slots:
            run = await describe(self._querier.client, child.workflow_id, child.run_id)
        if run is None:
            self._gone += 1
            return []
        if child.is_thread:
            return await self._read(run, section, follow=True)
        return await self.tree(run, follow=True)


def _draw_journal(
    journal: pb.JournalAnswer,
    history: HistoryReader,
    run: WorkflowExecutionDescription,
    section: Section,
) -> None:
    """Add what only the workflow knows: when its threads ran, and their lock waits and holds."""
    closed = run.close_time.timestamp() if run.close_time else 0
    for thread in journal.threads:
        lane = section.lane(ThreadInfo.at(thread.path, thread.name))
        lane.name = thread.name
        # The lane of the run's own thread keeps its times and status. They came from this run's
        # history or from its parent's, which know better how the run ended.
        if thread.path != history.run_thread.path:
            lane.began, lane.ended = thread.began, thread.ended or closed
            lane.status = thread.status if thread.ended or not closed else status_of(run)
            lane.failure = ""
        # A run that failed says nothing of its thread once that has been retried or skipped.
        if thread.status != "failed" or lane.status in ("failed", "awaiting_rescue"):
            _annotate(lane, thread)
    for interval in journal.spells:
        bar = Bar(
            "hold" if interval.token else "wait", "", interval.began, interval.ended or closed
        )
        bar.outcome = interval.outcome or "left open" * bool(closed)
        bar.lock_id, bar.token = interval.lock_id, interval.token
        _add_lock_bar(section, ThreadInfo.at(interval.path, interval.name), bar)
    for wait in journal.operator_waits:
        section.lane(ThreadInfo.at(wait.path, wait.name)).bars.append(_operator_bar(wait, closed))
    # The history shows holds too, but less exactly, so it only fills the gaps in the journal.
    if journal.spells_left_out or not journal.threads:
        known = {(interval.lock_id, interval.token) for interval in journal.spells}
        for holder, bar in history.holds:
            if (bar.lock_id, bar.token) not in known:
                _add_lock_bar(section, holder, bar)


def _operator_bar(wait: pb.OperatorInterval, closed: float) -> Bar:
    label = "paused" if wait.kind == "pause" else "awaiting rescue"
    bar = Bar("operator", label, wait.began, wait.ended or closed)
    bar.outcome = wait.outcome or "left open" * bool(closed)
    if wait.HasField("failure"):
        bar.failure = f"{wait.failure.type}: {wait.failure.message}"
    return bar


def _annotate(lane: Lane, thread: pb.ThreadEntry) -> None:
    if thread.HasField("failure"):
        lane.failure = f"{thread.failure.type}: {thread.failure.message}"
    if not thread.workflow_id:
        lane.waits = [wait.what for wait in thread.waits if wait.kind not in _DRAWN_AS_BARS]
    lane.details += [f"At {location(at)}" for at in thread.stack[:1]]


def _add_lock_bar(section: Section, thread: ThreadInfo, bar: Bar) -> None:
    bar.label = bar.lock_id.split(":", 2)[-1]
    bar.details = [f"Lock {bar.lock_id}", *[f"Token {bar.token}"] * bool(bar.token)]
    if bar.outcome in ("lost", "timed_out"):
        bar.failure = "The lease was lost" if bar.token else "The wait timed out"
    section.lane(thread).bars.append(bar)


def _lock_section(sections: Sequence[Section]) -> Section:
    """Return a section that shows the same waits and holds again, with one lane for each lock."""
    lanes: dict[str, Lane] = {}
    with_locks = [s for s in sections if any(b.lock_id for x in s.lanes.values() for b in x.bars)]
    for section in with_locks:
        for thread in section.lanes.values():
            who = f"{thread.path} {thread.name}"
            who = who if len(with_locks) == 1 else f"{section.title}, {who}"
            details = [f"Thread {thread.path} ({thread.name}) of {section.title}"]
            for bar in thread.bars:
                if bar.lock_id:
                    lane = lanes.setdefault(bar.lock_id, Lane("", bar.lock_id))
                    lane.bars.append(replace(bar, label=who, details=details + bar.details))
    return Section("Locks", "who held each resource, and who waited", dict(sorted(lanes.items())))
