"""``current_thread()``, in workflows and in the activities that they call."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput

from temporal_threads.errors import ThreadInfo
from temporal_threads.proto.threads_pb2 import Caller
from temporal_threads.runtime import wire
from temporal_threads.threads.tree import ENTRYPOINT, THREAD_HEADER, here

_CALLER: ContextVar[ThreadInfo] = ContextVar("temporal_threads_caller")


def current_thread() -> ThreadInfo:
    """The calling thread; inside an activity, the thread that called the activity."""
    if not activity.in_activity():
        return here().thread.info
    caller = _CALLER.get(None)
    if caller is None:
        raise RuntimeError(
            "current_thread() needs the plugin on the activity's worker too: "
            "pass plugins=[ThreadsPlugin()] to Client.connect()"
        )
    return caller


class CallerInbound(ActivityInboundInterceptor):
    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        sent = wire.header(input.headers, THREAD_HEADER, Caller)
        caller = ThreadInfo.at(sent.path, sent.name) if sent else ENTRYPOINT
        _CALLER.set(caller)
        if input.executor is not None and not isinstance(input.executor, ThreadPoolExecutor):
            # Context variables do not reach another process.
            input = replace(input, fn=partial(_call_as, caller, input.fn))
        return await super().execute_activity(input)


def _call_as(caller: ThreadInfo, fn: Callable[..., Any], *args: Any) -> Any:
    _CALLER.set(caller)
    return fn(*args)
