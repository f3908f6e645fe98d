"""A stretch of one task's code that owns the threads spawned in it.

Every thread has a scope round its whole body; ``scope()`` and lock blocks nest inside.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from temporalio import workflow

from temporal_threads import compat
from temporal_threads.errors import ThreadFailedError
from temporal_threads.runtime.driver import TaskDriver
from temporal_threads.runtime.waiting import resolve, wait_deferring_cancel, wait_ignoring_cancel
from temporal_threads.threads.failures import find_bug, is_cancel

if TYPE_CHECKING:
    from temporal_threads.threads.tree import ThreadNode

Finalizer = Callable[[bool], Awaitable[bool]]
"""Runs once a scope's threads have ended. Is told whether the scope is being cut short, outlasts
any cancel, and says whether one came."""

NONE_YET: Any = MappingProxyType({})
"""Stands for a dict until its first entry. Most threads never need theirs, and each allocation
brings the garbage collector's next pass nearer."""


class Scope:
    __slots__ = (
        "_cancelling",
        "_changed",
        "_failing",
        "_foreground",
        "_foreign_mark",
        "_mark",
        "aborted",
        "closed",
        "error",
        "failed",
        "finalizers",
        "holds",
        "members",
        "outer",
        "strand",
        "thread",
    )

    strand: TaskDriver

    def __init__(
        self, thread: ThreadNode[Any], outer: Scope | None, holds: tuple[Any, ...]
    ) -> None:
        self.thread = thread
        self.outer = outer
        """The scope round this one in the same thread."""
        self.holds = holds
        """The leases that code here runs under, apart from ``thread.holds``."""
        self.members: dict[ThreadNode[Any], None] = NONE_YET
        self.failed: dict[ThreadNode[Any], None] = NONE_YET
        """Members whose failure nobody has waited for."""
        self.finalizers: dict[object, Finalizer] = {}
        self.aborted = False
        self.error: BaseException | None = None
        """What the scope ends with, whatever its code does."""
        self.closed = False
        self._foreground = 0
        self._cancelling = self._failing = False
        self._changed: asyncio.Future[None] | None = None
        self._mark = 0
        self._foreign_mark = 0

    def open_block(self) -> Scope:
        """A scope inside this one, for code of the current task."""
        block = Scope(self.thread, self, self.holds)
        block.strand = TaskDriver.current(self.thread.run)
        block._mark = len(block.strand.raised)
        block._foreign_mark = block.strand.foreign_cancels()
        if block.strand is not self.strand:
            self.finalizers[block] = block._see_out
        return block

    async def _see_out(self, failing: bool) -> bool:
        """End a bare task's block from outside: nobody waits for the task, but its threads and
        leases must not outlive the scope round it."""
        run, cancel_came = self.thread.run, False
        while self._foreground and not (failing or cancel_came):
            ended = run.loop.create_future()
            member = next(member for member in self.members if not member.background)
            member.on_end[partial(resolve, ended)] = None
            cancel_came = await wait_ignoring_cancel(run, ended, partial(resolve, ended))
        if not self.closed:
            closed = run.loop.create_future()
            self.finalizers = {closed: partial(_resolving, closed), **self.finalizers}
            self.strand.task.add_done_callback(lambda _: resolve(closed))
            self.strand.cancel(closed)
            cancel_came |= await wait_ignoring_cancel(run, closed)
        return cancel_came

    @property
    def paused(self) -> bool:
        return self.thread.paused

    @property
    def winding_down(self) -> bool:
        return self._cancelling or self.aborted or self.closed

    def occupy(self) -> None:
        if self.thread.known_path is None:
            self.thread.attach()

    def cancel_landed(self) -> None:
        self.thread.spawned_at_cancel = self.thread.spawned

    def nearest_open(self) -> Scope:
        """Where new work goes: a bare task may outlive the block that it was created in."""
        scope = self
        while scope.closed and scope.outer is not None:
            scope = scope.outer
        return scope

    def add(self, member: ThreadNode[Any]) -> None:
        if self.members is NONE_YET:
            self.members, self.failed = {}, {}
        self.members[member] = None
        self._foreground += not member.background
        if self._failing or (self._cancelling and member.background):
            member.cancel()

    def remove(self, member: ThreadNode[Any], *, failed: bool) -> None:
        del self.members[member]
        self._foreground -= not member.background
        if failed:
            self.failed[member] = None
            if member.critical and not self._cancelling:
                self.abort()
        last_in_foreground = not member.background and not self._foreground
        if self._changed is not None and (last_in_foreground or not self.members):
            resolve(self._changed)

    def abort(self, error: BaseException | None = None, *, urgent: bool = False) -> None:
        """Cancel the scope's code, and end it with ``error`` or with its members' failures."""
        if self.closed:
            return
        self.aborted = True
        self.error = self.error or error
        self.strand.cancel(self, urgent=urgent)
        if self.outer is None:
            self.thread.stop()

    def time_out(self) -> None:
        if not self.closed:
            self.strand.cancel(self)

    async def close(self, error: BaseException | None) -> BaseException | None:
        """End the scope, whose code raised ``error`` or returned. Gives what to raise instead."""
        strand = self.strand
        returned = error is None or isinstance(error, workflow.ContinueAsNewError)
        mark = len(strand.raised)
        timed_out = self in strand.raised
        if returned and mark > self._mark:
            # The code caught a cancel, which still goes down to the threads that it had then.
            for member in list(self.members):
                if member.number <= self.thread.spawned_at_cancel:
                    member.cancel()
        cancel_came, cut_short = await self._drain(timed_out or not returned)
        own_cancel = strand.withdraw(self)
        outer_cancel = (
            len(strand.raised) > self._mark or strand.foreign_cancels() > self._foreign_mark
        )
        if returned and cut_short:
            error, returned, cancel_came = asyncio.CancelledError(), False, False
        cancelled = error is not None and is_cancel(error, requested=own_cancel or outer_cancel)

        if cancelled and outer_cancel and own_cancel and self.aborted and self.error is None:
            # A go thread's failure cut the clean-up short, so this is no clean cancel.
            if self.outer is not None:
                strand.postpone(self._mark)
            return failure_of(list(self.failed))
        if cancelled and (outer_cancel or not own_cancel):
            assert error is not None
            self._log_failures()
            return error if is_cancel(error, requested=False) else asyncio.CancelledError()
        if cancel_came and outer_cancel:
            strand.postpone(mark)
        if self.error is not None:
            error = self.error
        elif self.failed and (returned or (cancelled and self.aborted)):
            return failure_of(list(self.failed))
        elif cancelled or (returned and timed_out):
            # The one cancel that brings no error of its own is a block's timeout.
            error = TimeoutError("the scope did not end within its timeout")
        self._log_failures()
        return error

    async def close_block(self, error: BaseException | None) -> None:
        """``close``, as an ``__aexit__`` does it."""
        run = self.thread.run
        assert self.outer is not None
        if error is None or find_bug(error, self.thread.tree.failure_types) is None:
            outcome = await self.close(error)
            self.outer.finalizers.pop(self, None)
            if outcome is not None and outcome is not error:
                raise outcome
            return
        # If nobody catches this bug it must fail the workflow task that raised it: were a
        # clean-up committed first, no fixed code could replay the history. So the clean-up
        # gets as far as it can in this task, and the scope outside waits for the rest.
        outer = self.outer.nearest_open()
        clean_up = run.spawn_system_task(self._drain(True))
        outer.finalizers[self] = lambda _: wait_ignoring_cancel(run, clean_up)
        clean_up.add_done_callback(lambda _: outer.finalizers.pop(self, None))
        # A generator that is being dropped cannot wait at all.
        if not isinstance(error, GeneratorExit):
            await wait_deferring_cancel(run, run.spawn_system_task(compat.loop_idle()))
        self.closed = True
        self.strand.withdraw(self)
        self._log_failures()

    async def _drain(self, failing: bool) -> tuple[bool, bool]:
        """Wait for the members, then run the finalizers, latest first.

        Says whether a cancel came meanwhile, and whether it cut short a thread that the scope
        would have waited for.
        """
        run = self.thread.run
        cancel_came = cut_short = False
        while self.members or self.finalizers:
            failing = failing or cancel_came or self.aborted
            if not self.members:
                _, finalize = self.finalizers.popitem()
                cancel_came |= await finalize(failing)
                continue
            if failing or not self._foreground:
                self._cancelling, self._failing = True, failing
                for member in list(self.members):
                    member.cancel()
            self._changed = run.loop.create_future()
            try:
                await self._changed
            except asyncio.CancelledError:
                if not run.alive():
                    raise
                cancel_came = True
                cut_short |= self._foreground > 0
        self.closed = True
        return cancel_came, cut_short

    def _log_failures(self) -> None:
        for member in self.failed:
            workflow.logger.warning(
                "%s failed, but its parent ended for another reason",
                member.info,
                exc_info=member.error,
            )


async def _resolving(future: asyncio.Future[None], _: bool) -> bool:
    resolve(future)
    return False


def failure_of(threads: list[ThreadNode[Any]]) -> ThreadFailedError:
    """The error for whoever waited for ``threads``, whose failures now count as waited for."""
    for thread in threads:
        thread.mark_waited_for()
    return ThreadFailedError([t.info for t in threads], [t.error for t in threads if t.error])
