"""The lease object that workflow code gets, and who owns and releases it."""

from __future__ import annotations

import asyncio
import math
from datetime import UTC, datetime
from functools import partial
from types import TracebackType
from typing import Self

from temporalio import workflow

from temporal_threads.errors import (
    LockLostError,
)
from temporal_threads.locks.in_workflow.attachment import LeaseAttachment, RunLeases
from temporal_threads.locks.in_workflow.carrying import LeaseCarrier
from temporal_threads.locks.in_workflow.observer import LeaseObserver
from temporal_threads.locks.in_workflow.request import (
    LeaseCallbacks,
    LockRequest,
    RequestState,
)
from temporal_threads.locks.in_workflow.self_deadlock import SelfDeadlockCheck
from temporal_threads.locks.in_workflow.tenure import TaskOrigins, Tenure, current_task
from temporal_threads.locks.in_workflow.threads import end_threads_under
from temporal_threads.locks.in_workflow.waits import Release, RunWaits
from temporal_threads.locks.lease import OUTCOMES, Lease, lost
from temporal_threads.locks.protocol import fit
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.proto.locks_pb2 import Notice
from temporal_threads.runtime.driver import TaskDriver, WaitReason, checkpoint, waiting_for
from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.text import clip
from temporal_threads.runtime.waiting import (
    wait_ignoring_cancel,
)
from temporal_threads.threads.block import Block
from temporal_threads.threads.scope import Ending
from temporal_threads.threads.tree import (
    AnyThread,
)


def passes_to_run(thread: AnyThread, ending: Ending) -> bool:
    """Whether the run takes over the leases and requests of a thread that ends in this way."""
    return (
        thread.is_handler
        and ending is Ending.RETURNED
        and not thread.tree.top.scope.closed
        and ReplayGate.LEASES.is_open()
    )


class WorkflowLease(Lease):
    """A lease that workflow code holds.

    It joins a ``LockRequest``, which talks to the lock, to a ``LeaseAttachment``, which marks the
    code under the lease. It belongs to the scope of its thread until a block is entered, and from
    then on to that block. A handler that returns leaves it to the run, whose scope is the top
    thread's. The owning scope releases it at its end, and is aborted if it is lost. If that end
    is a continue-as-new, a lease with ``carry`` goes to the ``LeaseCarrier`` instead.
    """

    def __init__(self, request: LockRequest, thread: AnyThread) -> None:
        """Take the grant of ``request`` for ``thread``. Call this in the task that asked."""
        self._request = request
        self._run = run = thread.run
        self._thread = thread
        self._owner = thread.scope
        self._block: Block | None = None
        self._releaser: asyncio.Task[object] | None = None
        self._left_behind_by = ""
        """The event that released the lease, if no code asked for that."""
        self.member = request.grant.member
        """The member that a pool granted, or "" for another kind of lock."""
        self.resource = self.member or request.address.resource
        self.token = request.grant.token
        self.previous_outcome = OUTCOMES.get(request.grant.previous)
        self.attachment = attachment = LeaseAttachment(run, self._description(), in_block=False)
        self._tenure = attachment.tenure = Tenure(run, attachment.locked_id, self._outlived_error)
        thread.attach(attachment)
        self._owner.add_finalizer(self, self._at_end_of_thread)
        if TaskDriver.current(run) is not thread.driver:
            self._tenure.taker.add_done_callback(self._at_end_of_bare_task)

        deadlock_check = run.part(SelfDeadlockCheck)
        deadlock_check.add(attachment, thread)
        request.when_closed(partial(deadlock_check.remove, attachment))
        run.part(RunWaits).note_owner(request, self._who_releases)
        callbacks = LeaseCallbacks(
            on_lost=self._on_lost,
            on_extended=attachment.note_extended,
            on_work_may_be_running=attachment.work.note_work_may_be_running,
        )
        if request.state is RequestState.HELD:
            request.report_to(callbacks)
        else:
            request.hold(callbacks)

    @property
    def held(self) -> bool:
        return self.attachment.held

    @property
    def deadline(self) -> datetime | None:
        at = self._request.deadline
        return None if at == math.inf else datetime.fromtimestamp(at, UTC)

    @property
    def grant(self) -> Notice:
        return self._request.grant

    @property
    def deadline_ms(self) -> int:
        """The deadline as lock messages give it: in milliseconds, with 0 for none."""
        return self._request.grant.deadline_ms

    async def extend(self, duration: Duration) -> None:
        more = seconds(duration, "duration")
        checkpoint(self._run)
        if self.held and self._request.message.timeout_ms:
            wanted = self._request.extend(more)
            while self.held and self.deadline_ms / 1000 < wanted:
                with waiting_for(self._run, self._wait_reason):
                    await self._request.next_answer()
        self.attachment.raise_if_lost()
        self._raise_if_left_behind()
        if self.attachment.released:
            raise RuntimeError(f"the lease on {self.resource!r} cannot be extended: it is released")

    async def unlock(self) -> None:
        if not self._run.alive():
            return
        self._raise_if_left_behind()
        driver = TaskDriver.current(self._run)
        mark = driver.mark()
        with waiting_for(self._run, self._wait_reason):
            if await self._release(Ending.CUT_SHORT if self._thread.stopping else Ending.RETURNED):
                driver.postpone_cancel(mark)
        self._owner.remove_finalizer(self)

    async def __aenter__(self) -> Self:
        self._raise_if_left_behind()
        if self._block is not None or self.attachment.released:
            raise RuntimeError(f"the lease on {self.resource!r} has had its block: lock again")
        self.attachment.raise_if_lost()
        self._block = Block("enter a lock's block")
        self._detach()
        self._tenure.pass_to_block()
        self._tenure.note_used_from_outside(self._thread)
        self._owner.remove_finalizer(self)
        self._owner = self._block.scope
        self._owner.attach(self.attachment)
        self._owner.add_finalizer(self, self._release)
        self.attachment.note_block_entered()
        self._block.enter()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._block is not None
        await self._block.exit(error)

    def _note_unused(self) -> None:
        self._request.note_unused()

    def note_abandoned(self) -> None:
        """Have the next holder told that this lease was lost, although it will be released."""
        self._request.note_abandoned()

    def _description(self) -> Leases.LeaseRef:
        """Describe the lease for the activities and child workflows that run under it."""
        request, grant = self._request, self._request.grant
        return Leases.LeaseRef(
            lock_id=request.address.lock_id,
            resource=fit(self.resource),
            token=grant.token,
            deadline_ms=grant.deadline_ms,
            grace_ms=request.message.grace_ms,
            workflow_id=request.holder.workflow_id,
            run_id=request.holding_run_id,
            id=request.message.id,
            mutex_id=grant.mutex_id,
            request_run_id=grant.run_id if grant.run_id != request.holding_run_id else "",
            count=request.message.count,
            shared=request.message.shared,
            resized=grant.resized,
        )

    def _who_releases(self) -> Release | None:
        """Say which task has to go on before this lease is released, if that is known."""
        work, driver, taker = self.attachment.work, self._owner.driver, self._tenure.taker
        if self._releaser is not None:
            return Release(self._releaser, work=work)
        if self.attachment in self._run.part(RunLeases).leases or self._owner.closed:
            # A handler has left it to the run, so a later handler may unlock it.
            return None
        if self._block is not None:
            return Release(driver.task, work=work)
        return Release(driver.task if taker.done() else taker, self, work)

    def _wait_reason(self) -> WaitReason:
        return WaitReason("lease", f"its lease on {clip(self.resource)!r}")

    def _outlived_error(self) -> LockLostError:
        reason = self.attachment.loss_reason or (
            "it was released while this task, which was started under it, still ran. Wait for "
            "the task before the release, or start it outside the lease"
        )
        return lost(self.resource, self.token, reason)

    def _raise_if_left_behind(self) -> None:
        if self._left_behind_by and ReplayGate.LEASES.is_open():
            self.attachment.raise_if_lost()
            raise lost(self.resource, self.token, f"it was released when {self._left_behind_by}")

    # The end of its owner.

    async def _at_end_of_thread(self, ending: Ending) -> bool:
        """The finalizer of a lease that has no block."""
        thread = self._thread
        if self.held and passes_to_run(thread, ending):
            thread.detach(self.attachment)
            self._run.part(RunLeases).add(self.attachment)
            self._tenure.pass_to_run()
            self._thread, self._owner = thread.tree.top, thread.tree.top.scope
            self._owner.add_finalizer(self, self._at_end_of_thread)
            thread.when_ended(partial(self._at_end_of_handler, thread))
            return False
        if not self.attachment.released:
            self._left_behind_by = f"{thread.info}, which owned it, ended"
        return await self._release(ending)

    def _at_end_of_handler(self, handler: AnyThread) -> None:
        # A handler that has returned can still fail, for a thread that nobody waited for.
        if handler.error is not None:
            self._release_for(f"{handler.info} failed")

    def _at_end_of_bare_task(self, task: asyncio.Task[object]) -> None:
        if self._block is not None or self.attachment.released or not self._run.alive():
            return
        if task.cancelled():
            self._release_for("the task that took it was cancelled")
        elif error := task.exception():
            # Having been looked at, the exception would otherwise never be logged.
            workflow.logger.warning("A task failed while it held %r: %r", self, error)
            self._release_for("the task that took it failed")

    def _release_for(self, event: str) -> None:
        """Release the lease in the background, as the code that took it will not hand it on."""
        if self._block is None and self.held and ReplayGate.LEASES.is_open():
            self._left_behind_by = event
            releasing = self._run.spawn_system_task(self._release(Ending.CUT_SHORT))
            releasing.add_done_callback(lambda _: self._owner.remove_finalizer(self))

    # Its release.

    async def _release(self, ending: Ending) -> bool:
        """Wait for the work under the lease, and then release it or hand it to the next run.

        This is a block's finalizer.
        """
        work, cancel = self.attachment.work, ending is Ending.CUT_SHORT
        cancel_came, is_first_release = False, not self.attachment.released
        if not self.attachment.released:
            self._note_releaser()
            cancel_came = await end_threads_under(
                self.attachment, self._tenure, self._thread, cancel=cancel
            )
        # This comes first, or a task that keeps starting activities would prolong the wait.
        self.attachment.note_released()
        cancel_came |= await work.wait(cancel=cancel or cancel_came)
        carried = is_first_release and not cancel_came and self._is_carried_at(ending)
        self._run.part(LeaseObserver).lease_ended(self.attachment, carried=carried)
        self._detach()
        if carried:
            sent = self._run.part(LeaseCarrier).hand_over(
                self._thread, self._request, work_may_be_running=work.work_may_be_running
            )
        else:
            sent = self._request.release(work_may_be_running=work.work_may_be_running)
        return await wait_ignoring_cancel(self._run, sent) or cancel_came

    def _is_carried_at(self, ending: Ending) -> bool:
        return (
            ending is Ending.CONTINUES_AS_NEW
            and self._request.message.carry
            and self._request.state is RequestState.HELD
            # A thread that was given the lease for its block continues only itself.
            and self._owner.thread is self._thread
        )

    def _note_releaser(self) -> None:
        self._releaser = task = caller = current_task()
        if getattr(task.get_coro(), "cr_code", None) is WorkflowLease.unlock.__code__:
            # ``gather``, ``wait_for`` and ``shield`` make the call in a task of their own.
            caller = self._run.part(TaskOrigins).creator_of(task)
        if self._block is None:
            self._tenure.hand_to(caller)
            self._tenure.note_used_from_outside(self._thread)
        self._tenure.note_releaser(task)

    def _detach(self) -> None:
        self._thread.detach(self.attachment)
        self._run.part(RunLeases).discard(self.attachment)

    def _on_lost(self, reason: str) -> None:
        self.attachment.note_lost(reason)
        self._run.part(LeaseObserver).lease_ended(self.attachment)
        self._owner.abort(self.attachment.loss_error(), urgent=True)
        # An ordinary cancel reaches a scope's threads only after the scope's own code has unwound.
        # The grace period is already running, so these threads cannot wait for that.
        for thread in self._owner.thread.descendants():
            if self.attachment in thread.scope.block_attachments:
                thread.cancel(urgent=True)
        work = self.attachment.work
        work.cancel_activities()
        if work.is_pending and ReplayGate.LEASES.is_open():
            work.cancel_operations()
            # A worker without the plugin neither stops the work nor reports it.
            reporting = self._request.report_running_work(work.until_none_is_pending)
            self._run.spawn_system_task(reporting)
