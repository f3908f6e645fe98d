"""The answers to the two queries. They read the run and change nothing in it."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from temporal_threads.observe.grouping import (
    OPERATOR_WAITS,
    group_similar,
    in_reading_order,
    path_key,
    status_rank,
    without_numbers,
)
from temporal_threads.observe.record import waits
from temporal_threads.observe.record.journal import Journal, ThreadRecord
from temporal_threads.observe.user_code import Stack, source
from temporal_threads.proto import observe_pb2 as pb
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.text import clip
from temporal_threads.threads.rescue import RESCUE_WAIT
from temporal_threads.threads.tree import AnyThread, LocalTree

TREE_QUERY = "temporal-threads.tree"
JOURNAL_QUERY = "temporal-threads.journal"

MAX_WORKFLOWS = 500
# An answer has to fit one payload as JSON, and be made in the two seconds of one activation.
_MAX_BYTES = 250_000
_MAX_INSPECTED = 12_000
_MAX_IN_JOURNAL = 2_000
_MAX_ENTRIES = 300
_MAX_SIBLINGS = 30
_MAX_DEPTH = 20
_MAX_LISTED = 5
_MAX_FOR_OPERATORS = 100
_MAX_VARIABLES = 50
_VALUE_BYTES = 1_000
_ROOT_VALUE_BYTES = 50_000


class _Wait(NamedTuple):
    """One thing that a thread waits for, with the fields of the message that reports it."""

    kind: str
    what: str
    lock_id: str = ""
    workflow_id: str = ""
    until: float = 0


@dataclass(slots=True)
class _ThreadView:
    """All that an answer may say of one thread, before it is cut down to fit."""

    record: ThreadRecord
    stack: Stack
    waits: list[_Wait]
    holds: list[pb.LockInterval]
    children: list[_ThreadView]
    apart: bool = False
    """It is never grouped, as the client will query its workflow or an operator needs its path."""
    likeness: int = 0
    """Siblings that have the same number here may be shown as one group."""


def tree(run: Run, request: pb.TreeRequest) -> pb.TreeAnswer:
    """Answer the tree query: the requested thread, with as many descendants as fit."""
    threads, journal = run.part(LocalTree), run.part(Journal)
    live = [threads.top, *threads.top.descendants()]
    census = Counter(thread.status.value for thread in live[threads.start is not None :])
    census += journal.unsuccessful + Counter(completed=journal.completed)
    answer = pb.TreeAnswer(root_workflow_id=threads.root_workflow_id, census=census)
    seen = _view_threads(journal, live, request.path or threads.top.path)
    if seen:
        workflows = min(request.workflows, MAX_WORKFLOWS)
        _compare(seen, workflows)
        _select(seen[0], answer.root, _MAX_ENTRIES + workflows)
    return answer


def journal(run: Run) -> pb.JournalAnswer:
    """Answer the journal query: the threads and lock intervals that a timeline needs."""
    top, kept = run.part(LocalTree).top, run.part(Journal)
    live = [top, *top.descendants()]
    seen = _view_threads(kept, live[:_MAX_IN_JOURNAL], top.path)
    answer, room = pb.JournalAnswer(), _MAX_BYTES
    for each in sorted(seen, key=lambda each: status_rank(each.record.status)):
        if room < 0 and each is not seen[0]:
            continue
        _describe(each, entry := answer.threads.add())
        room -= entry.ByteSize()
    room = _MAX_BYTES
    for interval in (*kept.open_intervals.values(), *reversed(kept.past_intervals)):
        if (room := room - interval.ByteSize()) < 0:
            break
        answer.spells.append(interval)
    room = _MAX_BYTES // 2
    for wait in (*kept.open_operator_waits.values(), *reversed(kept.past_operator_waits)):
        if (room := room - wait.ByteSize()) < 0:
            break
        answer.operator_waits.append(wait)
    answer.operator_waits_left_out = kept.operator_waits_begun - len(answer.operator_waits)
    ever = len(live) + kept.completed + kept.unsuccessful.total()
    answer.threads_left_out = ever - len(answer.threads)
    answer.spells_left_out = len(kept.open_intervals) + kept.intervals_ended - len(answer.spells)
    return answer


def _view_threads(journal: Journal, live: list[AnyThread], path: str) -> list[_ThreadView]:
    """Give the thread at ``path`` and its descendants, each after its parent."""
    ended = list(journal.ended_threads())
    known = {thread.path for thread in live} | {record.path for record in ended}
    if path not in known:
        links = [
            *(t.path for t in live if t.child_workflow_id),
            *(r.path for r in ended if r.workflow_id),
        ]
        path = max((link for link in links if path.startswith(f"{link}.")), key=len, default="")
    below = f"{path}."
    pending, holds = _in_flight(journal)
    seen = {
        record.path: _ThreadView(record, record.failed_at, [], [], [])
        for record in ended
        if record.path == path or record.path.startswith(below)
    }
    wanted = (t for t in live if t.path == path or t.path.startswith(below))
    for thread in islice(wanted, _MAX_INSPECTED):
        record = ThreadRecord.of(thread)
        stack, blocks = record.failed_at, list[_Wait]()
        if thread.error_to_rescue is not None:
            blocks = [_Wait(*RESCUE_WAIT)]
        elif not thread.done():
            stack, blocks = _waits_of(thread, pending.get(record.path, []))
        if thread.paused_by_operator:
            blocks = [_Wait("pause", "an operator: thread resume"), *blocks]
        seen[record.path] = _ThreadView(record, stack, blocks, holds.get(record.path, []), [])
    if path not in seen:
        return []
    found = sorted(seen.values(), key=lambda each: path_key(each.record.path))
    for each in found[1:]:
        # An early failure may be remembered for longer than its parent, so skip any gap.
        above = each.record.path.rpartition(".")[0]
        while above not in seen:
            above = above.rpartition(".")[0]
        seen[above].children.append(each)
    return found


def _in_flight(journal: Journal) -> tuple[dict[str, list[_Wait]], dict[str, list[pb.LockInterval]]]:
    """Give what each thread has asked for, and the leases that it holds, both by its path."""
    pending: dict[str, list[_Wait]] = defaultdict(list)
    holds: dict[str, list[pb.LockInterval]] = defaultdict(list)
    for interval in journal.open_intervals.values():
        if interval.token:
            holds[interval.path].append(interval)
        else:
            pending[interval.path].append(
                _Wait("lock", f"lock {interval.lock_id}", interval.lock_id)
            )
    for work in journal.work.values():
        what = f"{work.kind.replace('_', ' ')} {clip(work.name)}"
        pending[work.path].append(_Wait(work.kind, what, workflow_id=work.workflow_id))
    for path, timer in journal.timers():
        pending[path].append(_Wait("timer", "a timer", until=timer.when()))
    return pending, holds


def _waits_of(thread: AnyThread, pending: list[_Wait]) -> tuple[Stack, list[_Wait]]:
    if thread.status == "pending":
        return (), [_Wait("turn", "its turn under spawn_each's limit")]
    stack, blocked = waits.inspect(thread)
    if blocked and blocked.kind == "timer" and any(wait.until for wait in pending):
        blocked = None
    found = [_Wait(*blocked), *pending] if blocked else pending or [_Wait("future", "a future")]
    if (handler := thread.interrupter) is not None:
        what = f"its interrupt handler, thread {handler.path} ({clip(handler.name)})"
        return stack, [_Wait("interrupt", what), *found]
    return stack, found


def _compare(seen: list[_ThreadView], workflows: int) -> None:
    """Give the same ``likeness`` to threads that differ only in numbers and values."""
    links = [each for each in seen if each.record.workflow_id]
    links = in_reading_order(links, lambda each: (each.record.status, each.record.name))
    for each in links[:workflows]:
        each.apart = True
    held = (each for each in seen if each.waits and each.waits[0].kind in OPERATOR_WAITS)
    for each in islice(held, _MAX_FOR_OPERATORS):
        each.apart = True
    kinds: dict[Hashable, int] = {}
    for each in reversed(seen):
        record = each.record
        key = (
            record.path if each.apart else bool(record.workflow_id),
            without_numbers(record.name),
            record.status,
            record.failure and (record.failure[0], without_numbers(record.failure[1])),
            each.stack,
            tuple(
                [
                    wait.lock_id or wait.workflow_id or without_numbers(wait.what)
                    for wait in each.waits
                ]
            ),
            tuple([hold.lock_id for hold in each.holds]),
            frozenset([child.likeness for child in each.children]),
        )
        each.likeness = kinds.setdefault(key, len(kinds))


def _select(root: _ThreadView, into: pb.ThreadEntry, entries: int) -> None:
    """Fill the answer level by level, until it is full."""
    _describe(root, into)
    room = _MAX_BYTES - _add_variables(root.record, into, _ROOT_VALUE_BYTES, _MAX_BYTES // 2)
    queue = deque([(root, into, 1)])
    while queue:
        parent, entry, depth = queue.popleft()
        alike = group_similar(parent.children, lambda child: child.likeness)
        alike.sort(
            key=lambda members: (status_rank(members[0].record.status), not members[0].holds)
        )
        siblings = 0
        for members in alike:
            first, last = members[0], members[-1].record
            siblings += not first.apart
            if entries <= 0 or room <= 0 or (siblings > _MAX_SIBLINGS and not first.apart):
                continue
            _describe(first, child := entry.children.add())
            _add_variables(first.record, child, _VALUE_BYTES, room)
            if len(members) > 1:
                child.group.count = len(members)
                child.group.last_path, child.group.last_name = last.path, clip(last.name)
            entries, room = entries - 1, room - child.ByteSize()
            if depth < _MAX_DEPTH:
                queue.append((first, child, depth + 1))


def _describe(seen: _ThreadView, entry: pb.ThreadEntry) -> None:
    record = seen.record
    entry.path, entry.name, entry.status = record.path, clip(record.name), record.status
    entry.began, entry.ended = record.began, record.ended
    entry.spawned, entry.workflow_id = record.spawned, record.workflow_id
    entry.retries = record.retries
    entry.stack.extend(map(source, seen.stack))
    if record.failure:
        entry.failure.type, entry.failure.message = record.failure
    alike = list(Counter(seen.waits).items())
    for wait, count in alike[:_MAX_LISTED]:
        what = f"{count:,} x {wait.what}" if count > 1 else wait.what
        entry.waits.add(**wait._replace(what=clip(what, 500))._asdict())
    if rest := sum(count for _, count in alike[_MAX_LISTED:]):
        entry.waits.add(kind="more", what=f"{rest:,} more")
    entry.holds.extend(seen.holds[:_MAX_LISTED])
    if len(seen.holds) > _MAX_LISTED:
        entry.notes.append(f"it holds {len(seen.holds) - _MAX_LISTED:,} more leases")


def _add_variables(record: ThreadRecord, entry: pb.ThreadEntry, each: int, room: int) -> int:
    """Add the values of up to ``each`` bytes that fit in ``room``, and give the bytes used."""
    used = 0
    for name, payload in islice(record.variables.items(), _MAX_VARIABLES):
        variable = entry.variables.add(name=clip(name), size=len(payload.data))
        if payload.ByteSize() <= min(each, room - used):
            variable.payload = payload.SerializeToString()
        used += variable.ByteSize()
    if len(record.variables) > _MAX_VARIABLES:
        entry.notes.append(f"it has {len(record.variables) - _MAX_VARIABLES:,} more variables")
    return used
