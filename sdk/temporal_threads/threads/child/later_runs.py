"""Keeping a child-workflow thread the same thread when it continues as new, or is retried."""

from __future__ import annotations

from dataclasses import replace

from temporalio.api.common.v1 import Payload
from temporalio.worker import ContinueAsNewInput

from temporal_threads.proto.carried_pb2 import EarlierRuns
from temporal_threads.proto.threads_pb2 import Pause
from temporal_threads.runtime import wire
from temporal_threads.runtime.carry_over import CarryOver, Section
from temporal_threads.runtime.continuation import Participant
from temporal_threads.runtime.run import Run
from temporal_threads.threads.child.child_side import (
    InterruptReporter,
    OperatorWaitReporter,
    PauseReceiver,
)
from temporal_threads.threads.tree import THREAD_HEADER, AnyThread, LocalTree

_EARLIER_RUNS_HEADER = "temporal-threads-earlier-runs"
_PAUSE = Section("pause", Pause)


def retry_headers(thread: AnyThread) -> dict[str, Payload]:
    """Give the headers with which a retried child goes on numbering its children."""
    return numbering_headers(thread) if thread.retries else {}


def numbering_headers(thread: AnyThread) -> dict[str, Payload]:
    """Give the headers with which another run of ``thread`` goes on numbering its children."""
    return {_EARLIER_RUNS_HEADER: wire.encode_header(EarlierRuns(spawned=thread.spawned))}


class LaterRuns(Participant):
    """Hands on the thread's place in the tree, its parent's pause, and what it has numbered."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tree = run.part(LocalTree)

    def load(self) -> None:
        """Go on from where the previous run has stopped, before any code runs."""
        run = self._run
        earlier = wire.header(run.info.headers, _EARLIER_RUNS_HEADER, EarlierRuns)
        if earlier is None or self._tree.start is None:
            return
        self._tree.top.continue_numbering(earlier.spawned)
        run.part(InterruptReporter).run_number += earlier.count
        if pause := run.part(CarryOver).inherited(_PAUSE):
            run.part(PauseReceiver).receive(pause)

    async def settle(self, request: ContinueAsNewInput) -> None:
        # The server drops a signal whose sender closes first.
        await self._run.part(InterruptReporter).wait_until_sent()
        await self._run.part(OperatorWaitReporter).wait_until_sent()
        self._run.part(CarryOver).provide(_PAUSE, self._run.part(PauseReceiver).latest)

    def carry(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        earlier = EarlierRuns(
            count=self._run.part(InterruptReporter).run_number, spawned=self._tree.top.spawned
        )
        headers = {
            **request.headers,
            THREAD_HEADER: self._run.info.headers[THREAD_HEADER],
            _EARLIER_RUNS_HEADER: wire.encode_header(earlier),
        }
        return replace(request, headers=headers)
