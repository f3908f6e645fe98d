"""Formatting a thread tree as text and as JSON."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime

from google.protobuf.message import Message
from rich.text import Text

from temporal_threads.cli.output import printable
from temporal_threads.observe.collect.queries import status_of
from temporal_threads.observe.collect.tree import ThreadTree, not_shown
from temporal_threads.observe.grouping import LIVE_STATUSES, status_rank
from temporal_threads.observe.labels import LAST_SECOND
from temporal_threads.observe.user_code import location
from temporal_threads.proto import observe_pb2 as pb
from temporal_threads.runtime.text import clip

_STYLES = {
    "running": "cyan",
    "paused": "yellow",
    "awaiting_rescue": "bold red",
    "completed": "green",
    "failed": "bold red",
    "terminated": "red",
    "timed_out": "red",
}
_VALUE_WIDTH = 100


def as_text(tree: ThreadTree, now: float) -> Text:
    """Format the tree for a terminal. Durations in an open run are measured up to ``now``."""
    run, status = tree.run, status_of(tree.run)
    total = tree.census.total()
    counts = sorted(tree.census.items(), key=lambda pair: (status_rank(pair[0]), pair[0]))
    head = _line(
        (run.id, "bold"),
        (f"  {run.workflow_type}  ", ""),
        (_words(status), _STYLES.get(status, "dim")),
        (f"  {total:,} thread{'s' * (total != 1)}: ", "dim"),
        (", ".join(f"{count:,} {_words(status)}" for status, count in counts), "dim"),
    )
    if run.close_time is not None:
        now = run.close_time.timestamp()
    return Text("\n").join([head, *_lines(tree.root, "", "", now)])


def _lines(thread: pb.ThreadEntry, title_prefix: str, indent: str, now: float) -> Iterator[Text]:
    """Yield the lines of a thread and its descendants. Only the root has no ``title_prefix``."""
    hidden = not_shown(thread)
    yield Text.assemble((title_prefix, "dim"), _title(thread, now))
    detail_prefix = indent + ("│  " if thread.children or hidden else "   ")
    for detail in _details(thread, now, whole=not title_prefix):
        yield Text.assemble((detail_prefix, "dim"), detail)
    for number, child in enumerate(thread.children, 1):
        last = number == len(thread.children) and not hidden
        branch, below = ("└─ ", "   ") if last else ("├─ ", "│  ")
        yield from _lines(child, indent + branch, indent + below, now)
    if hidden:
        yield Text(f"{indent}└─ {hidden:,} more not shown", "dim")


def _title(thread: pb.ThreadEntry, now: float) -> Text:
    group, status = thread.group, (_words(thread.status), _STYLES.get(thread.status, "dim"))
    if group.count:
        name = thread.name + (f" … {group.last_name}" if group.last_name != thread.name else "")
        return _line(
            (f"{thread.path} … {group.last_path}  ", ""),
            (f"{group.count:,} x {name}  ", "bold"),
            status,
            ("  as child workflows" * bool(thread.workflow_id), "dim"),
            ("  the first of them:" * any(_details(thread, now, whole=False)), "dim"),
        )
    return _line(
        (f"{thread.path}  ", ""),
        (f"{thread.name}  ", "bold"),
        status,
        (f"  {_duration((thread.ended or now) - thread.began)}" if thread.began else "", "dim"),
        (f"  retry {thread.retries:,}" if thread.retries else "", "dim"),
        (f"  in workflow {thread.workflow_id}" if thread.workflow_id else "", "dim"),
    )


def _details(thread: pb.ThreadEntry, now: float, *, whole: bool) -> Iterator[Text]:
    """Yield the lines below a thread's title. Unless ``whole`` is set, long values are clipped."""
    verb = "waits for" if thread.status in LIVE_STATUSES else "waited for"
    for wait in thread.waits:
        yield _line((f"{verb} ", "dim"), (_wait(wait, now), "yellow" if wait.lock_id else ""))
    for hold in thread.holds:
        since = f" for {_duration(now - hold.began)}, token {hold.token}"
        yield _line(("holds ", "dim"), (f"lock {hold.lock_id}", "magenta"), (since, "dim"))
    if thread.HasField("failure"):
        yield _line((f"{thread.failure.type}: {thread.failure.message}", "red"))
    if thread.stack:
        yield _line((f"at {', from '.join(map(location, thread.stack))}", "dim"))
    for variable in thread.variables:
        value = f"<{variable.size:,} bytes>"
        if variable.json:
            value = json.dumps(json.loads(variable.json), ensure_ascii=False)
        yield _line(
            (f"{variable.name} = ", "dim"), (value if whole else clip(value, _VALUE_WIDTH), "")
        )
    for note in thread.notes:
        yield _line((f"({note})", "yellow"))


def _wait(wait: pb.WaitEntry, now: float) -> str:
    if wait.until:
        left = wait.until - now
        return f"{wait.what}, due in {_duration(left)}" if left > 0 else f"{wait.what}, now due"
    held = f", held by {', '.join(map(_holder, wait.holders))}" if wait.holders else ""
    return wait.what + held + (f"; {wait.waiters:,} waiting" if wait.waiters else "")


def _holder(holder: pb.HolderEntry) -> str:
    if holder.path:
        return f"thread {holder.path} ({holder.name})"
    return f"process {holder.process}" if holder.process else f"workflow {holder.workflow_id}"


def _line(*parts: tuple[str, str]) -> Text:
    """Join styled parts into one line. Newlines are escaped, so a name cannot forge a thread."""
    flat = ((printable(t).replace("\n", "\\n").replace("\t", "\\t"), style) for t, style in parts)
    return Text.assemble(*flat)


def _words(status: str) -> str:
    return status.replace("_", " ")


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{max(seconds, 0):.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def as_json(tree: ThreadTree) -> dict[str, object]:
    return {
        "workflow_id": tree.run.id,
        "run_id": tree.run.run_id,
        "workflow_type": tree.run.workflow_type,
        "status": status_of(tree.run),
        "census": dict(sorted(tree.census.items())),
        "thread": _thread_json(tree.root),
    }


def _thread_json(thread: pb.ThreadEntry) -> dict[str, object]:
    return {
        "path": thread.path,
        "name": thread.name,
        "status": thread.status,
        "began": _timestamp(thread.began),
        "ended": _timestamp(thread.ended),
        "workflow_id": thread.workflow_id or None,
        "group": _fields(thread.group) or None,
        "stack": [_fields(at) for at in thread.stack],
        "waits": [_wait_json(wait) for wait in thread.waits],
        "holds": [
            {"lock_id": hold.lock_id, "token": hold.token, "since": _timestamp(hold.began)}
            for hold in thread.holds
        ],
        "variables": {v.name: json.loads(v.json) for v in thread.variables if v.json},
        "large_variables": {v.name: v.size for v in thread.variables if not v.json},
        "failure": _fields(thread.failure) or None,
        "retries": thread.retries,
        "notes": list(thread.notes),
        "children": [_thread_json(child) for child in thread.children],
        "children_not_shown": not_shown(thread),
    }


def _wait_json(wait: pb.WaitEntry) -> dict[str, object]:
    fields = _fields(wait)
    if wait.until:
        fields["until"] = _timestamp(wait.until)
    if wait.lock_id:
        fields["holders"] = [_fields(holder) for holder in wait.holders]
    return fields


def _fields(message: Message) -> dict[str, object]:
    """Return the fields that are set. Unlike in protobuf's JSON, 64-bit integers stay numbers."""
    return {field.name: value for field, value in message.ListFields()}


def _timestamp(seconds: float) -> str | None:
    if not seconds:
        return None
    return datetime.fromtimestamp(min(seconds, LAST_SECOND), UTC).isoformat(timespec="milliseconds")
