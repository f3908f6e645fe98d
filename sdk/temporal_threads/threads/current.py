"""``current_thread()``, in workflows and in the activities that they call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import TypeVar

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.worker import ExecuteActivityInput

from temporal_threads.errors import ThreadInfo
from temporal_threads.proto.threads_pb2 import Caller
from temporal_threads.runtime import wire
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import ENTRYPOINT, THREAD_HEADER, current_scope, scope_of_caller

T = TypeVar("T")

_CALLER: ContextVar[ThreadInfo] = ContextVar("temporal_threads_caller")


def current_thread() -> ThreadInfo:
    """Return the number, path and name of the calling thread.

    In an activity, return those of the thread that started the activity.

    Raises:
        RuntimeError: The caller is an activity whose worker lacks ``ThreadsPlugin``.
    """
    if not activity.in_activity():
        return current_scope().thread.info
    caller = _CALLER.get(None)
    if caller is None:
        raise RuntimeError(
            "current_thread() needs the plugin on the activity's worker too: "
            "pass plugins=[ThreadsPlugin()] to Client.connect()"
        )
    return caller


def caller_headers(run: Run) -> dict[str, Payload]:
    """Give the headers that tell an activity which thread is starting it.

    The entrypoint sends none, so a workflow that never uses the library keeps its commands.
    """
    caller = scope_of_caller(run).thread.info
    return {} if caller == ENTRYPOINT else headers_naming(caller.path, caller.name)


def headers_naming(path: str, name: str) -> dict[str, Payload]:
    """Give the headers that make the thread at ``path`` an activity's ``current_thread()``."""
    return {THREAD_HEADER: wire.encode_header(Caller(path=path, name=name))}


def caller_named_in(headers: Mapping[str, Payload]) -> ThreadInfo:
    """Give the thread that started the activity which has these headers."""
    sent = wire.header(headers, THREAD_HEADER, Caller)
    return ThreadInfo.at(sent.path, sent.name) if sent else ENTRYPOINT


def with_current_thread(input: ExecuteActivityInput) -> ExecuteActivityInput:
    """Make ``current_thread()`` work in the activity that is about to run with ``input``."""
    caller = caller_named_in(input.headers)
    _CALLER.set(caller)
    if input.executor is None or isinstance(input.executor, ThreadPoolExecutor):
        return input
    # The activity runs in another process, which context variables do not reach.
    return replace(input, fn=partial(_call_as, caller, input.fn))


def _call_as(caller: ThreadInfo, fn: Callable[..., T], *args: object) -> T:
    _CALLER.set(caller)
    return fn(*args)
