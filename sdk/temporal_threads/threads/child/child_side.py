"""The child's side of a thread that runs as a child workflow, where it is the top thread."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from google.protobuf.json_format import MessageToDict
from temporalio.exceptions import ApplicationError

from temporal_threads.errors import FIELDS_KEY
from temporal_threads.proto.control_pb2 import OperatorWaitReport
from temporal_threads.proto.threads_pb2 import FailedThreadState, Pause
from temporal_threads.runtime import signals
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import wait_deferring_cancel
from temporal_threads.threads.child.messages import FAILED_STATE_FIELD, INTERRUPTED
from temporal_threads.threads.failures import find_bug, pack, portable
from temporal_threads.threads.operator_waits import OperatorWaits
from temporal_threads.threads.tree import LocalTree

T = TypeVar("T")

OPERATOR_WAIT = signals.Signal("temporal-threads.operator-wait", OperatorWaitReport)


class PauseReceiver:
    """Applies the parent's pauses to this run. They are numbered, as one may overtake another."""

    def __init__(self, run: Run) -> None:
        self._tree = run.part(LocalTree)
        self._sequence = 0

    def receive(self, pause: Pause) -> None:
        if pause.sequence > self._sequence:
            self._sequence = pause.sequence
            self._tree.set_paused_by_parent(pause.paused)

    def latest(self) -> Pause | None:
        """Give the parent's message that counts, if it has sent any."""
        paused = self._tree.paused_by_parent
        return Pause(sequence=self._sequence, paused=paused) if self._sequence else None


class InterruptReporter:
    """Tells the parent when an interrupt pauses or resumes this child-workflow thread."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tree = run.part(LocalTree)
        self._last = Pause()
        self._sending: asyncio.Task[None] | None = None
        self.run_number = run.info.attempt
        """Which of the thread's runs this is. Each numbers its reports anew."""

    async def wait_until_sent(self) -> None:
        if self._sending is not None:
            await wait_deferring_cancel(self._run, self._sending)

    def report_any_change(self) -> None:
        run, top = self._run, self._tree.top
        paused = top.interrupter is not None and not top.stopping
        if paused == self._last.paused or not run.alive() or not ReplayGate.THREADS.is_open():
            return
        assert run.info.parent is not None
        self._last = Pause(
            sequence=self._last.sequence + 1,
            paused=paused,
            path=top.path,
            workflow_id=run.info.workflow_id,
            attempt=self.run_number,
        )
        self._sending = run.spawn_system_task(
            signals.try_send(run.info.parent.workflow_id, INTERRUPTED.of(self._last))
        )


class OperatorWaitReporter:
    """Tells the parent whether any thread in this child workflow waits for an operator.

    One report is on its way at a time, so none overtakes another.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._reported = False
        self._sending: asyncio.Task[None] | None = None

    @property
    def in_transit(self) -> bool:
        return self._sending is not None

    async def wait_until_sent(self) -> None:
        if self._sending is not None:
            await wait_deferring_cancel(self._run, self._sending)

    def report_any_change(self) -> None:
        if self._sending is None and self._run.alive():
            self._sending = self._run.spawn_system_task(self._send())

    async def _send(self) -> None:
        run = self._run
        assert run.info.parent is not None
        while (waiting := bool(run.part(OperatorWaits))) != self._reported:
            self._reported = waiting
            report = OperatorWaitReport(
                path=run.part(LocalTree).top.path, workflow_id=run.info.workflow_id, waiting=waiting
            )
            await signals.try_send(run.info.parent.workflow_id, OPERATOR_WAIT.of(report))
        self._sending = None


async def reporting_to_parent(run: Run, top_thread: Awaitable[T]) -> T:
    """Await the top thread. In a child-workflow thread, put its failure in the parent's terms."""
    tree = run.part(LocalTree)
    if tree.start is None:
        return await top_thread
    run.mark_used()
    if tree.start.wants_pauses:
        tree.when_pauses_change(run.part(InterruptReporter).report_any_change)
        report = run.part(OperatorWaitReporter).report_any_change
        run.part(OperatorWaits).when_threads_change(report)
    try:
        return await top_thread
    except Exception as error:
        if not run.alive() or find_bug(error, tree.failure_types):
            raise
        failure = pack(portable(error))
    raise _with_failed_state(tree, failure) if tree.start.wants_estate else failure


def _with_failed_state(tree: LocalTree, error: BaseException) -> BaseException:
    """Wrap ``error`` in one that also carries what the parent's failure handler needs."""
    top = tree.top
    state = FailedThreadState(
        spawned=top.spawned,
        variables={name: cell.payload.SerializeToString() for name, cell in top.cells.items()},
        secret=[name for name, cell in top.cells.items() if cell.secret],
    )
    if state.ByteSize() > tree.run.part(Budget).max_payload // 2:
        state = FailedThreadState(spawned=state.spawned, too_large=True)
    state.cancelled = top.cancel_requested and not top.driver.has_pending_cancel
    # The wrapper keeps everything that a retry policy looks at.
    wrapper = ApplicationError(
        getattr(error, "message", ""),
        {FIELDS_KEY: {FAILED_STATE_FIELD: MessageToDict(state)}},
        type=error.type if isinstance(error, ApplicationError) else None,
        non_retryable=getattr(error, "non_retryable", False),
        next_retry_delay=getattr(error, "next_retry_delay", None),
    )
    wrapper.__cause__ = error
    return wrapper
