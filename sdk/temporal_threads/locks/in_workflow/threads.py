"""Ending the threads that were started under a lease, before its release.

A scope has done that by the time that it releases its leases, but ``unlock()`` can come earlier.
"""

from __future__ import annotations

from functools import partial

from temporal_threads.locks.in_workflow.attachment import LeaseAttachment
from temporal_threads.locks.in_workflow.tenure import TaskOrigins, Tenure
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.waiting import resolve, wait_ignoring_cancel
from temporal_threads.threads.tree import AnyThread, scope_of_caller


async def end_threads_under(
    lease: LeaseAttachment, tenure: Tenure, owner: AnyThread, *, cancel: bool
) -> bool:
    """Wait for the threads as a scope does: those in the background are cancelled last.

    With ``cancel``, or if the caller is cancelled meanwhile, all are cancelled, and the wait goes
    on. The result says whether a cancel came.
    """
    cancel_came = False
    while (threads := _outermost_under(lease, tenure, owner)) and ReplayGate.LEASES.is_open():
        foreground = [] if cancel or cancel_came else [t for t in threads if not t.background]
        if not foreground:
            for thread in threads:
                thread.cancel()
        cancel_came |= await _wait_until_ended_or_cancelled(foreground or threads)
    return cancel_came


def _outermost_under(lease: LeaseAttachment, tenure: Tenure, owner: AnyThread) -> list[AnyThread]:
    """Give the running threads under the lease, but none that could not end before the caller."""
    caller = scope_of_caller(owner.run).thread
    threads = lease.work.child_threads
    if tenure.has_tasks:
        for parent in dict.fromkeys([owner, caller]):
            threads += [t for t in parent.descendants() if thread_began_under(t, lease, tenure)]
    above = set(caller.lineage()) if threads else set()
    can_end = dict.fromkeys(
        thread
        for thread in threads
        if thread not in above and not thread.done() and not thread.paused_until_end_of(caller)
    )
    return [thread for thread in can_end if thread.parent not in can_end]


def thread_began_under(thread: AnyThread, lease: LeaseAttachment, tenure: Tenure) -> bool:
    # A thread inherits the leases of all its parent's tasks, so its task's origin says more.
    driver = thread.driver
    if driver.coroutine is not None and thread.run.part(TaskOrigins).knows(driver.task):
        return tenure.includes(driver.task, thread)
    return lease in thread.scope.block_attachments


async def _wait_until_ended_or_cancelled(threads: list[AnyThread]) -> bool:
    for thread in threads:
        if not thread.done():
            ended = thread.run.loop.create_future()
            thread.when_ended(partial(resolve, ended))
            if await wait_ignoring_cancel(thread.run, ended, partial(resolve, ended)):
                return True
    return False
