"""Collecting one thread tree, from its workflows and from the locks that its threads wait for."""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowExecutionDescription, WorkflowQueryFailedError
from temporalio.converter import AdvancedJSONEncoder, PayloadConverter
from temporalio.service import RPCError

from temporal_threads.client.lookup import describe, is_running, plain_client
from temporal_threads.locks.status.cycles import Cycle, find_cycle
from temporal_threads.locks.status.holders import LockHolder, query_member_holders, query_occupancy
from temporal_threads.observe.collect.queries import (
    CONCURRENT_CALLS,
    NoAnswerError,
    RunQuerier,
    activity_context,
    status_of,
)
from temporal_threads.observe.grouping import (
    LIVE_STATUSES,
    OPERATOR_WAITS,
    group_similar,
    in_reading_order,
    path_key,
    without_numbers,
)
from temporal_threads.proto import observe_pb2 as pb
from temporal_threads.runtime.text import clip

_MAX_HOLDERS = 5
_MAX_RETRIES = 5


class UnknownThreadError(LookupError):
    """No thread that the workflow remembers has that path."""


@dataclass(frozen=True)
class ThreadTree:
    """The threads of one run at one moment, including those in its child workflows."""

    run: WorkflowExecutionDescription
    root: pb.ThreadEntry
    census: Counter[str]
    """How many threads have each status, in the workflows that were queried."""


async def thread_tree(
    querier: RunQuerier,
    run: WorkflowExecutionDescription,
    *,
    path: str = "",
    max_workflows: int = 100,
) -> ThreadTree:
    """Return the thread at ``path`` with its descendants. By default it is the run method's thread.

    Raises ``NoAnswerError`` if ``run`` does not answer, and ``UnknownThreadError`` if no thread has
    that path. If a child workflow or a lock does not answer, its thread gets a note instead.
    """
    collector = _TreeCollector(querier, max_workflows)
    root = await collector.find(run, path)
    await collector.name_holders(root)
    _regroup(root)
    return ThreadTree(run, root, +collector.census)


def walk(thread: pb.ThreadEntry) -> Iterator[pb.ThreadEntry]:
    """Yield ``thread`` and all its descendants, each parent before its children."""
    yield thread
    for child in thread.children:
        yield from walk(child)


def not_shown(thread: pb.ThreadEntry) -> int:
    """Count the threads that ``thread`` spawned which the tree shows neither alone nor grouped."""
    own = (child for child in thread.children if child.path.rpartition(".")[0] == thread.path)
    return thread.spawned - sum(child.group.count or 1 for child in own)


@dataclass(frozen=True)
class _AwaitedLock:
    """What the tree shows of a lock that one of its threads waits for."""

    waiters: int
    holders: list[LockHolder]
    cycle: Cycle | None = None


class _TreeCollector:
    """Queries a run and its child workflows, and joins their answers into one tree.

    It descends into at most ``workflows`` child workflows, and takes the most urgent threads first.
    """

    def __init__(self, querier: RunQuerier, workflows: int) -> None:
        self._querier = querier
        self._workflows_left = workflows
        self._slots = asyncio.Semaphore(CONCURRENT_CALLS)
        self.census: Counter[str] = Counter()

    async def find(self, run: WorkflowExecutionDescription, path: str) -> pb.ThreadEntry:
        """Return the whole subtree at ``path``, following child workflows down to that thread."""
        root = await self._ask(run, path)
        while path and root.path != path:
            if not root.path or not (child := await self._child_of(run, root.workflow_id)):
                raise UnknownThreadError(
                    f"workflow {run.id} has no thread {path}, or has forgotten it since it ended"
                )
            run, root = child, await self._ask(child, path)
        await self._descend(run, root)
        return root

    async def _ask(self, run: WorkflowExecutionDescription, path: str = "") -> pb.ThreadEntry:
        """Query one run for its threads, and correct the answer by what the server knows."""
        request = pb.TreeRequest(path=path, workflows=self._workflows_left)
        answer = await self._querier.tree(run, request)
        census, root = Counter(dict(answer.census)), answer.root
        converter = self._querier.converter(answer.root_workflow_id).payload_converter
        for thread in walk(root):
            for variable in thread.variables:
                _decode_variable(variable, converter)
            if thread.status in LIVE_STATUSES and not is_running(run):
                # The run was closed from outside or never used the library, so it recorded no end.
                thread.status = status_of(run)
        if not is_running(run):
            census[status_of(run)] += sum(census.pop(status, 0) for status in LIVE_STATUSES)
        elif not path:
            root.notes.extend(await self._retry_notes(run))
        self.census += census
        return root

    async def _retry_notes(self, run: WorkflowExecutionDescription) -> list[str]:
        """Return a note for each activity that is being retried.

        Only the server knows of attempts, and it does not know which thread started an activity,
        so the notes go on the run's root thread.
        """
        retried = [each for each in run.raw_description.pending_activities if each.attempt > 1]
        notes = []
        for activity in sorted(retried, key=lambda each: -each.attempt)[:_MAX_RETRIES]:
            name, queue = activity.activity_type.name, activity.activity_options.task_queue.name
            context = activity_context(run, activity.activity_id, name, queue)
            failure = await self._querier.failure(context, activity.last_failure)
            notes.append(f"activity {clip(name)} is on attempt {activity.attempt}, after {failure}")
        return notes

    async def _descend(self, run: WorkflowExecutionDescription, root: pb.ThreadEntry) -> None:
        """Add the threads in the child workflows of ``root`` and of its descendants in ``run``."""
        threads = in_reading_order(walk(root), lambda thread: (thread.status, thread.name))
        visits = []
        for thread in threads:
            own = [wait.workflow_id for wait in thread.waits if wait.workflow_id]
            link = [thread.workflow_id] if thread.workflow_id and thread.status != "pending" else []
            for workflow_id in link + own:
                if thread.group.count or not self._workflows_left:
                    thread.notes.append("not looked into: use --thread, or raise --max-workflows")
                    break
                self._workflows_left -= 1
                visits.append(self._visit(run, thread, workflow_id))
        await asyncio.gather(*visits)

    async def _visit(
        self, parent: WorkflowExecutionDescription, thread: pb.ThreadEntry, workflow_id: str
    ) -> None:
        """Query one child workflow, and attach its threads to ``thread``."""
        try:
            run = await self._child_of(parent, workflow_id)
            if run is None:
                thread.notes.append("the server has no run of its child workflow")
                return
            inner = await self._ask(run)
        except (NoAnswerError, RPCError) as error:
            thread.notes.append(str(error))
            return
        await self._descend(run, inner)
        if workflow_id == thread.workflow_id:
            _merge(thread, inner)
        else:
            # A child workflow that is not a thread is shown as a subtree of the thread that waits.
            inner.workflow_id, inner.name = workflow_id, run.workflow_type
            thread.children.append(inner)

    async def _child_of(
        self, parent: WorkflowExecutionDescription, workflow_id: str
    ) -> WorkflowExecutionDescription | None:
        async with self._slots:
            run = await describe(self._querier.client, workflow_id)
        # An unrelated workflow may since have reused the child's ID.
        return run if run and run.parent_id == parent.id else None

    async def name_holders(self, root: pb.ThreadEntry) -> None:
        """Add to each wait for a lock the length of the lock's queue, and who holds the lock."""
        threads = list(walk(root))
        waits = [
            (t, wait)
            for t in threads
            if t.status in LIVE_STATUSES
            for wait in t.waits
            if wait.lock_id
        ]
        lock_ids = list(dict.fromkeys(wait.lock_id for _, wait in waits))
        answers = await asyncio.gather(*map(self._query_lock, lock_ids))
        locks = dict(zip(lock_ids, answers, strict=True))
        ours = {(hold.lock_id, hold.token): hold for thread in threads for hold in thread.holds}
        for thread, wait in waits:
            if (lock := locks[wait.lock_id]) is None:
                thread.notes.append(
                    f"no worker answered for lock {wait.lock_id}: is its task queue served?"
                )
                continue
            wait.waiters = lock.waiters
            if lock.cycle is not None:
                thread.notes.append(f"a deadlock holds up lock {wait.lock_id}: {lock.cycle}")
            for holder in lock.holders[:_MAX_HOLDERS]:
                ticket = holder.ticket
                # A holder's thread can be named only if that thread is in this tree.
                hold = ours.get((holder.locked_id, ticket.token), pb.LockInterval())
                wait.holders.add(
                    workflow_id=ticket.workflow_id,
                    token=ticket.token,
                    path=hold.path,
                    name=hold.name,
                    process=ticket.request.holder,
                )

    async def _query_lock(self, lock_id: str) -> _AwaitedLock | None:
        """Return None if no worker answers in time."""
        try:
            async with asyncio.timeout(self._querier.timeout), self._slots:
                client = plain_client(self._querier.client)
                lock = await query_occupancy(client, lock_id)
                if lock is None:
                    return _AwaitedLock(waiters=0, holders=[])
                direct = await query_member_holders(client, lock.state, _MAX_HOLDERS)
        except (TimeoutError, RPCError, WorkflowQueryFailedError):
            return None
        cycle = None
        with suppress(TimeoutError):
            async with asyncio.timeout(self._querier.timeout), self._slots:
                cycle = await find_cycle(client, lock_id)
        return _AwaitedLock(len(lock.state.waiters), [*lock.holders, *direct], cycle)


def _decode_variable(variable: pb.VariableEntry, converter: PayloadConverter) -> None:
    """Replace the variable's payload with its value as JSON."""
    if not variable.payload:
        return
    payload = Payload.FromString(variable.payload)
    variable.payload = b""
    try:
        value = converter.from_payload(payload)
    except Exception:
        # The payload has a custom encoding that this client has no converter for.
        value = f"<{payload.metadata.get('encoding', b'').decode(errors='replace')}>"
    try:
        variable.json = json.dumps(value, cls=AdvancedJSONEncoder, allow_nan=False)
    except (TypeError, ValueError):
        variable.json = json.dumps(repr(value))


def _merge(outer: pb.ThreadEntry, inner: pb.ThreadEntry) -> None:
    """Merge a child workflow's own view of its thread, ``inner``, into its parent's, ``outer``.

    The status stays as the parent sees it.
    """
    if outer.status in LIVE_STATUSES and inner.status in LIVE_STATUSES:
        waits = [wait for wait in outer.waits if wait.kind != "child_workflow"]
        outer.ClearField("waits")
        outer.waits.extend([*waits, *inner.waits])
    if not outer.stack:
        outer.stack.extend(inner.stack)
    if not outer.variables:
        outer.variables.extend(inner.variables)
    outer.spawned = max(outer.spawned, inner.spawned)
    outer.holds.extend(inner.holds)
    outer.children.extend(inner.children)
    outer.notes.extend(inner.notes)


def _regroup(thread: pb.ThreadEntry) -> Hashable:
    """Fold similar sibling threads into groups, now that their child workflows are known.

    Return a key that is equal for threads which may be shown as one group.
    """
    thread.children.sort(key=lambda child: path_key(child.path))
    keyed = [(_regroup(child), child) for child in thread.children]
    kept = []
    for members in group_similar(
        keyed, lambda pair: pair[0], lambda pair: pair[1].group.count or 1
    ):
        first = members[0][1]
        if len(members) > 1:
            count = sum(child.group.count or 1 for _, child in members)
            path, name = max(
                ((c.group.last_path or c.path, c.group.last_name or c.name) for _, c in members),
                key=lambda last: path_key(last[0]),
            )
            first.group.CopyFrom(pb.Group(count=count, last_path=path, last_name=name))
        kept.append(first)
    thread.ClearField("children")
    thread.children.extend(sorted(kept, key=lambda child: path_key(child.path)))
    needs_path = not thread.group.count and any(w.kind in OPERATOR_WAITS for w in thread.waits)
    return (
        thread.path if needs_path else "",
        without_numbers(thread.name),
        thread.status,
        bool(thread.workflow_id),
        tuple((at.file, at.line) for at in thread.stack),
        (thread.failure.type, without_numbers(thread.failure.message)),
        tuple(wait.lock_id or without_numbers(wait.what) for wait in thread.waits),
        tuple(hold.lock_id for hold in thread.holds),
        tuple(map(without_numbers, thread.notes)),
        frozenset(key for key, _ in keyed),
    )
