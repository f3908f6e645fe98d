"""Where a suspended thread is in the user's code, and what it is waiting for."""

from __future__ import annotations

import asyncio

from temporalio import workflow

from temporal_threads import compat
from temporal_threads.observe.user_code import Line, Stack, innermost, is_user_frame, line_of
from temporal_threads.runtime.driver import WaitReason
from temporal_threads.threads.tree import AnyThread

# The library's own waits record their reason. These cannot, so they are recognised in the stack.
_FOREIGN_WAITS = {
    asyncio.sleep.__code__: WaitReason("timer", "a timer"),
    workflow.sleep.__code__: WaitReason("timer", "a timer"),
    workflow.wait_condition.__code__: WaitReason("condition", "a condition"),
}


def inspect(thread: AnyThread) -> tuple[Stack, WaitReason | None]:
    """Give the thread's innermost lines of user code, and the reason for its wait if known."""
    awaited: object = thread.driver.coroutine
    lines: list[Line] = []
    foreign = None
    while awaited is not None:
        frame, awaited = compat.suspended_at(awaited)
        if frame is None:
            continue
        if is_user_frame(frame):
            lines.append(line_of(frame))
            foreign = None
        elif foreign is None:
            foreign = _FOREIGN_WAITS.get(frame.f_code)
    recorded = thread.driver.wait_reason
    return innermost(lines), recorded() if recorded else foreign
