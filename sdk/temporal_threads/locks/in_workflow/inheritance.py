"""The leases that a child workflow inherits from the holder, at any depth."""

from __future__ import annotations

from dataclasses import replace

from temporalio.worker import ContinueAsNewInput

from temporal_threads import compat
from temporal_threads.locks.delivery.messages import running_work_notice
from temporal_threads.locks.delivery.workflow import warn_holders
from temporal_threads.locks.in_workflow.attachment import LEASES_HEADER, LeaseAttachment, RunLeases
from temporal_threads.locks.protocol import NOTICE_SIGNAL
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.runtime import signals, wire
from temporal_threads.runtime.continuation import Continuation, Participant
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import wait_ignoring_cancel
from temporal_threads.threads.scope import Ending
from temporal_threads.threads.tree import LocalTree


def inherit_leases(run: Run) -> None:
    """If this run is a child workflow, put it under the leases that its header names."""
    inherited = wire.header(run.info.headers, LEASES_HEADER, Leases) if run.info.parent else None
    if inherited is None:
        return
    tree = run.part(LocalTree)
    passive = _PassiveLeases(run, inherited)
    run.part(Continuation).join(passive)
    tree.top.scope.add_finalizer(passive, passive.finalize)
    for description in inherited.leases if tree.start else ():
        lease = _ThreadLease(run, description, in_block=True)
        tree.top.scope.attach(lease)
        tree.top.scope.add_finalizer(lease, lease.finalize)


class _ThreadLease(LeaseAttachment):
    """A lease that a child-workflow thread has inherited. The thread waits for its own work."""

    async def finalize(self, ending: Ending) -> bool:
        """Wait for the child's work, and tell the holder if some may still be running."""
        cancel_came = await self.work.wait(cancel=ending is Ending.CUT_SHORT)
        if self.work.work_may_be_running:
            notice = signals.Envelope(NOTICE_SIGNAL, [running_work_notice(self.description)])
            sending = signals.try_send(self.description.workflow_id, notice)
            cancel_came |= await wait_ignoring_cancel(
                self._run, self._run.spawn_system_task(sending)
            )
        return cancel_came


class _PassiveLeases(Participant):
    """The inherited leases of a plain child workflow, and of any child's handlers.

    Such a workflow may never call the library, and may move between workers that inherit leases
    and workers that do not. So its leases only add headers, which a replay does not compare. It
    waits for nothing. If it ends with work unfinished, it tells the holders within its last
    workflow task, which no worker has to continue from.
    """

    def __init__(self, run: Run, inherited: Leases) -> None:
        self._run = run
        self._warned = False
        self._leases = [
            LeaseAttachment(run, description, in_block=True, passive=True)
            for description in inherited.leases
        ]
        for lease in self._leases:
            run.part(RunLeases).add(lease)
            if run.info.attempt > 1:
                # The parent was not told that the previous run failed.
                lease.work.note_work_may_be_running()
        compat.on_reset(self._on_reset)

    def _on_reset(self) -> None:
        # Nor is the parent told of a reset, and the old run's activities may still be running.
        for lease in self._leases:
            lease.work.note_work_may_be_running()

    def on_request(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        header = self._run.info.headers[LEASES_HEADER]
        return replace(request, headers={**request.headers, LEASES_HEADER: header})

    async def settle(self, request: ContinueAsNewInput) -> None:
        await self.finalize(Ending.CONTINUES_AS_NEW)

    async def finalize(self, _: Ending) -> bool:
        """Warn the holders of unfinished work. Of a run that fails, its parent assumes as much."""
        unfinished = [each.description for each in self._leases if each.work.work_may_be_running]
        if self._warned or not unfinished or not ReplayGate.LEASES.is_open():
            return False
        self._warned = True
        warning = self._run.spawn_system_task(warn_holders(unfinished))
        return await wait_ignoring_cancel(self._run, warning)
