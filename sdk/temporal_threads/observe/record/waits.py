"""What a thread waits on, read from its suspended stack, so that waiting itself records nothing."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from types import CodeType
from typing import Any

from temporalio import workflow

from temporal_threads import compat
from temporal_threads.channels.channel import Channel, Sending
from temporal_threads.channels.select import select
from temporal_threads.channels.wait_group import WaitGroup
from temporal_threads.fanout.api import for_each, parallel_map
from temporal_threads.locks.in_workflow.lease import WorkflowLease
from temporal_threads.observe.code import Line, Stack, clip, innermost, is_users, line_of
from temporal_threads.runtime.driver import TaskDriver
from temporal_threads.threads.child.link import Link
from temporal_threads.threads.scope import Scope
from temporal_threads.threads.tree import ThreadNode
from temporal_threads.threads.waits import wait_all, wait_any, wait_first
from temporal_threads.variables.variable import Variable

_NAMED = 3

Blocked = tuple[str, str]
"""The kind of a wait, and what it is for."""


def inspect(thread: ThreadNode[Any]) -> tuple[Stack, Blocked | None]:
    """Where it is in the user's code, and the call of ours that it is blocked in."""
    task = getattr(thread.scope.strand, "task", None)
    awaited: object = task.get_coro() if task else None
    lines: list[Line] = []
    call = None
    while awaited is not None:
        frame, awaited = compat.suspended_at(awaited)
        if frame is None:
            continue
        if frame.f_code is TaskDriver.drive.__code__:
            # What came before is the user's interceptors.
            lines, call, awaited = [], None, frame.f_locals["coroutine"]
        elif is_users(frame):
            lines.append(line_of(frame))
            call = None
        elif call is None and frame.f_code in _READERS:
            call = frame
    return innermost(lines), call and _READERS[call.f_code](call.f_locals)


def _channel(channel: Channel[Any]) -> str:
    return "a channel" if channel.name is None else f"channel {clip(str(channel.name))!r}"


def _thread(thread: ThreadNode[Any]) -> str:
    return f"thread {thread.path} ({clip(thread.name)})"


def _case(case: object) -> str:
    if isinstance(case, Channel):
        return f"a value from {_channel(case)}"
    if isinstance(case, Sending):
        return f"room in {_channel(case.channel)}"
    return _thread(case) if isinstance(case, ThreadNode) else "a future"


def _listed(cases: Iterable[object], count: int) -> str:
    more = f" and {count - _NAMED:,} more" if count > _NAMED else ""
    return ", ".join(map(_case, islice(cases, _NAMED))) + more


def _select(args: Mapping[str, Any]) -> Blocked:
    cases = [case for case in args["cases"] if case is not None]
    return "select", f"the first of: {_listed(cases, len(cases))}"


def _threads(how: str) -> Callable[[Mapping[str, Any]], Blocked]:
    def read(args: Mapping[str, Any]) -> Blocked:
        left = [thread for thread in args["threads"] if not thread.done()]
        return "threads", how * (len(left) > 1) + _listed(left, len(left))

    return read


def _close(args: Mapping[str, Any]) -> Blocked:
    members = args["self"].members
    if not members:
        return "clean_up", "the end of its clean-up"
    return "children", f"its children: {_listed(members, len(members))}"


def _variable(args: Mapping[str, Any]) -> Blocked:
    return "variable", f"variable {clip(args['self'].name)!r}"


# A reader sees the call's parameters, which unlike its other locals are as stable as its name.
_CALLS: dict[Callable[..., Any], Callable[[Mapping[str, Any]], Blocked]] = {
    Channel.receive: lambda args: ("channel", _case(args["self"])),
    Channel.send: lambda args: ("channel", f"room in {_channel(args['self'])}"),
    select: _select,
    WaitGroup.wait: lambda args: ("wait_group", f"a wait group at {args['self'].count:,}"),
    ThreadNode.join: lambda args: ("threads", _thread(args["self"])),
    wait_all: _threads("all of: "),
    wait_any: _threads("any of: "),
    wait_first: _threads("the first of: "),
    Scope.close: _close,
    Link.execute: lambda _: ("child_workflow", "its child workflow"),
    **dict.fromkeys(
        (Variable.get, Variable.set, Variable.add, Variable.update, Variable.wait_until), _variable
    ),
    **dict.fromkeys((for_each, parallel_map), lambda _: ("fan_out", "a fan-out")),
    **dict.fromkeys(
        (WorkflowLease.extend, WorkflowLease.unlock),
        lambda args: ("lease", f"its lease on {clip(args['self'].resource)!r}"),
    ),
    **dict.fromkeys((asyncio.sleep, workflow.sleep), lambda _: ("timer", "a timer")),
    workflow.wait_condition: lambda _: ("condition", "a condition"),
}
_READERS: dict[CodeType, Callable[[Mapping[str, Any]], Blocked]] = {
    call.__code__: read for call, read in _CALLS.items()
}
