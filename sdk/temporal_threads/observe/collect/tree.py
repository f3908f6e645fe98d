"""Gathering one thread tree from its workflows and from the locks that it waits for."""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowExecutionDescription, WorkflowQueryFailedError
from temporalio.converter import AdvancedJSONEncoder, PayloadConverter
from temporalio.service import RPCError

from temporal_threads.client.lookup import describe, is_running, plain_client
from temporal_threads.locks import delivery
from temporal_threads.observe.code import clip
from temporal_threads.observe.collect.asking import (
    CONCURRENT_CALLS,
    Asker,
    NoAnswerError,
    activity_context,
    status_of,
)
from temporal_threads.observe.likeness import generic, groups, order, urgency
from temporal_threads.proto import observe_pb2 as pb
from temporal_threads.proto.locks_pb2 import State

_LIVE = ("running", "pending", "paused")
_MAX_HOLDERS = 5
_MAX_RETRIES = 5


class UnknownThreadError(LookupError):
    """No thread that the workflow remembers has that path."""


@dataclass(frozen=True)
class ThreadTree:
    run: WorkflowExecutionDescription
    root: pb.Thread
    census: Counter[str]
    """How many threads have each status, in the workflows that were asked."""


async def thread_tree(
    asker: Asker, run: WorkflowExecutionDescription, *, path: str = "", max_workflows: int = 100
) -> ThreadTree:
    """The thread at ``path``, by default the run method's, and its descendants.

    Raises ``NoAnswerError`` if ``run`` does not answer, and ``UnknownThreadError``.
    A child workflow or a lock that does not answer gets a note.
    """
    gatherer = _Gatherer(asker, max_workflows)
    root = await gatherer.find(run, path)
    await gatherer.name_holders(root)
    _regroup(root)
    return ThreadTree(run, root, +gatherer.census)


def walk(thread: pb.Thread) -> Iterator[pb.Thread]:
    yield thread
    for child in thread.children:
        yield from walk(child)


def not_shown(thread: pb.Thread) -> int:
    """How many of its own children are in no entry."""
    own = (child for child in thread.children if child.path.rpartition(".")[0] == thread.path)
    return thread.spawned - sum(child.group.count or 1 for child in own)


class _Gatherer:
    def __init__(self, asker: Asker, workflows: int) -> None:
        self._asker = asker
        self._workflows_left = workflows
        self._slots = asyncio.Semaphore(CONCURRENT_CALLS)
        self.census: Counter[str] = Counter()

    async def find(self, run: WorkflowExecutionDescription, path: str) -> pb.Thread:
        root = await self._ask(run, path)
        while path and root.path != path:
            if not root.path or not (child := await self._child_of(run, root.workflow_id)):
                raise UnknownThreadError(
                    f"workflow {run.id} has no thread {path}, or has forgotten it since it ended"
                )
            run, root = child, await self._ask(child, path)
        await self._descend(run, root)
        return root

    async def _ask(self, run: WorkflowExecutionDescription, path: str = "") -> pb.Thread:
        request = pb.TreeRequest(path=path, workflows=self._workflows_left)
        answer = await self._asker.tree(run, request)
        census, root = Counter(dict(answer.census)), answer.root
        converter = self._asker.converter(answer.root_workflow_id).payload_converter
        for thread in walk(root):
            for variable in thread.variables:
                _decode(variable, converter)
            if thread.status in _LIVE and not is_running(run):
                # It was stopped from outside, or never used the library.
                thread.status = status_of(run)
        if not is_running(run):
            census[status_of(run)] += sum(census.pop(status, 0) for status in _LIVE)
        elif not path:
            root.notes.extend(await self._retries(run))
        self.census += census
        return root

    async def _retries(self, run: WorkflowExecutionDescription) -> list[str]:
        """Only the server knows of attempts, and it does not know whose they are."""
        retried = [each for each in run.raw_description.pending_activities if each.attempt > 1]
        notes = []
        for activity in sorted(retried, key=lambda each: -each.attempt)[:_MAX_RETRIES]:
            name, queue = activity.activity_type.name, activity.activity_options.task_queue.name
            context = activity_context(run, activity.activity_id, name, queue)
            failure = await self._asker.failure(context, activity.last_failure)
            notes.append(f"activity {clip(name)} is on attempt {activity.attempt}, after {failure}")
        return notes

    async def _descend(self, run: WorkflowExecutionDescription, root: pb.Thread) -> None:
        """Look into the child workflows of ``root`` and of its descendants in ``run``."""
        threads = sorted(walk(root), key=lambda thread: urgency(thread.status))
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
        self, parent: WorkflowExecutionDescription, thread: pb.Thread, workflow_id: str
    ) -> None:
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
            # An ordinary child workflow has a tree of its own.
            inner.workflow_id, inner.name = workflow_id, run.workflow_type
            thread.children.append(inner)

    async def _child_of(
        self, parent: WorkflowExecutionDescription, workflow_id: str
    ) -> WorkflowExecutionDescription | None:
        async with self._slots:
            run = await describe(self._asker.client, workflow_id)
        # Its ID may have been used again by another.
        return run if run and run.parent_id == parent.id else None

    async def name_holders(self, root: pb.Thread) -> None:
        threads = list(walk(root))
        waits = [
            (t, wait) for t in threads if t.status in _LIVE for wait in t.waits if wait.lock_id
        ]
        lock_ids = list(dict.fromkeys(wait.lock_id for _, wait in waits))
        states = dict(zip(lock_ids, await asyncio.gather(*map(self._lock, lock_ids)), strict=True))
        ours = {(hold.lock_id, hold.token): hold for thread in threads for hold in thread.holds}
        for thread, wait in waits:
            if isinstance(state := states[wait.lock_id], str):
                thread.notes.append(state)
                continue
            wait.waiters = len(state.waiters)
            mutex_ids = {loan.member: loan.mutex_id for loan in state.loans}
            for ticket in state.holders[:_MAX_HOLDERS]:
                locked_id = mutex_ids.get(ticket.member, wait.lock_id)
                hold = ours.get((locked_id, ticket.token), pb.Spell())
                wait.holders.add(
                    workflow_id=ticket.workflow_id,
                    token=ticket.token,
                    path=hold.path,
                    name=hold.name,
                    process=ticket.request.holder,
                )

    async def _lock(self, lock_id: str) -> State | str:
        try:
            async with asyncio.timeout(self._asker.timeout), self._slots:
                client = plain_client(self._asker.client)
                state = await delivery.status_through_loan(client, lock_id) or State()
                # A pool also waits for those who have its members' mutexes.
                taken = [loan for loan in state.loans if loan.queued and not loan.ends_ms]
                for loan in taken[:_MAX_HOLDERS]:
                    mutex = await delivery.status_through_loan(client, loan.mutex_id) or State()
                    for ticket in mutex.holders:
                        ticket.member = loan.member
                        state.holders.append(ticket)
                return state
        except (TimeoutError, RPCError, WorkflowQueryFailedError):
            return f"no worker answered for lock {lock_id}: is its task queue served?"


def _decode(variable: pb.Variable, converter: PayloadConverter) -> None:
    if not variable.payload:
        return
    payload = Payload.FromString(variable.payload)
    variable.payload = b""
    try:
        value = converter.from_payload(payload)
    except Exception:
        # The user's own encoding, which this client was not given.
        value = f"<{payload.metadata.get('encoding', b'').decode(errors='replace')}>"
    try:
        variable.json = json.dumps(value, cls=AdvancedJSONEncoder, allow_nan=False)
    except (TypeError, ValueError):
        variable.json = json.dumps(repr(value))


def _merge(outer: pb.Thread, inner: pb.Thread) -> None:
    """Join the two ends of a child-workflow thread. Its parent has the last word on its status."""
    if outer.status in _LIVE and inner.status in _LIVE:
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


def _regroup(thread: pb.Thread) -> Hashable:
    """Group the children that have turned out alike. Gives what ``thread`` is like."""
    thread.children.sort(key=lambda child: order(child.path))
    keyed = [(_regroup(child), child) for child in thread.children]
    kept = []
    for members in groups(keyed, lambda pair: pair[0], lambda pair: pair[1].group.count or 1):
        first = members[0][1]
        if len(members) > 1:
            count = sum(child.group.count or 1 for _, child in members)
            path, name = max(
                ((c.group.last_path or c.path, c.group.last_name or c.name) for _, c in members),
                key=lambda last: order(last[0]),
            )
            first.group.CopyFrom(pb.Group(count=count, last_path=path, last_name=name))
        kept.append(first)
    thread.ClearField("children")
    thread.children.extend(sorted(kept, key=lambda child: order(child.path)))
    return (
        generic(thread.name),
        thread.status,
        bool(thread.workflow_id),
        tuple((at.file, at.line) for at in thread.stack),
        (thread.failure.type, generic(thread.failure.message)),
        tuple(wait.lock_id or generic(wait.what) for wait in thread.waits),
        tuple(hold.lock_id for hold in thread.holds),
        tuple(map(generic, thread.notes)),
        frozenset(key for key, _ in keyed),
    )
