"""Calling an ancestor thread that is in a workflow further up, and waiting for its reply.

A request is a signal command, so it leaves exactly once, when its workflow task commits. It goes
up one workflow at a time, because any ancestor may own what it names by then. The workflow that
answers it replies straight to the caller.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import NamedTuple, TypeGuard

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.exceptions import FailureError

from temporal_threads import compat
from temporal_threads.errors import LimitError
from temporal_threads.proto.threads_pb2 import AncestorReply, AncestorRequest
from temporal_threads.runtime import shares, signals
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import resolve, wait_deferring_cancel
from temporal_threads.threads.child.messages import ANCESTOR_REQUEST, NO_VALUE, Subject, subject_of
from temporal_threads.threads.tree import LocalTree

# Even a refusal takes some of the ancestor's history, so a burst must not arrive all at once.
_MAX_IN_FLIGHT = 16
_ACROSS = "across workflows"


class Answer(NamedTuple):
    """An ancestor's reply, and the user's value that came with it."""

    reply: AncestorReply
    value: Payload


class DetachedError(Exception):
    """The parent workflow has closed, which a child outlives only if it has been reset."""

    def __init__(self, reply: AncestorReply) -> None:
        super().__init__(reply.message)
        self.reply = reply


class AncestorClient:
    """Sends one run's requests up the tree, and matches the replies to them."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._answers: dict[str, asyncio.Future[Answer]] = {}
        self._in_flight = asyncio.Semaphore(_MAX_IN_FLIGHT)
        # Asking again after a refusal would use up the room that the refusal was meant to keep.
        self._refusals: dict[Subject, AncestorReply] = {}
        self._followers: dict[str, Callable[[Answer], None]] = {}
        self._ahead: asyncio.Future[None] | None = None

    async def call(
        self,
        request: AncestorRequest,
        value: Payload = NO_VALUE,
        *,
        changes_state: bool = False,
        waits_long: bool = False,
    ) -> Answer:
        """Send ``request``, whose ID and caller are filled in here, and give the answer.

        A call that ``changes_state`` is seen through: a cancel is raised at the next await. One
        that ``waits_long`` does not hold up other calls. Raises ``LimitError`` if any workflow on
        the way has no room for it.
        """
        run = self._run
        check_room(run, request)
        what = f"the value for {subject_of(request).name}"
        run.part(Budget).check_payload(value.ByteSize(), what)
        self._identify(request)
        waiting = self._answers[request.id] = run.loop.create_future()
        run.spawn_system_task(self._exchange(request, value, waiting, waits_long, self._ahead))
        try:
            answer: Answer = await (
                wait_deferring_cancel(run, waiting) if changes_state else waiting
            )
        finally:
            del self._answers[request.id]
        if answer.reply.outcome == AncestorReply.OVER_LIMIT:
            raise LimitError(answer.reply.message, limit=answer.reply.limit)
        return answer

    def notify(self, request: AncestorRequest) -> None:
        """Send a request that has no reply."""
        if self._run.alive():
            self._identify(request)
            self._run.spawn_system_task(self.send(request, NO_VALUE))

    def follow(self, request_id: str, receive: Callable[[Answer], None]) -> None:
        """Give ``receive`` every reply to the requests that are passed to ``send`` with this ID."""
        self._followers[request_id] = receive

    def keep_calls_behind(self, delivered: asyncio.Future[None]) -> None:
        """Have later calls wait for ``delivered``, so that none overtakes what came before it."""
        self._ahead = delivered

    def receive(self, reply: AncestorReply, value: Payload) -> None:
        if reply.id in self._answers:
            resolve(self._answers[reply.id], Answer(reply, value))
        elif reply.id in self._followers:
            self._followers[reply.id](Answer(reply, value))

    def _identify(self, request: AncestorRequest) -> None:
        request.id, request.caller = workflow.uuid4().hex, self._run.info.workflow_id

    async def _exchange(
        self,
        request: AncestorRequest,
        value: Payload,
        answer: asyncio.Future[Answer],
        waits_long: bool,
        ahead: asyncio.Future[None] | None,
    ) -> None:
        if ahead is not None:
            await ahead
        async with self._in_flight:
            if refusal := self._refusals.get(subject_of(request)):
                resolve(answer, Answer(refusal, NO_VALUE))
            if answer.done():
                return
            await self.send(request, value)
            if waits_long:
                return
            await asyncio.wait([answer])
            reply = AncestorReply() if answer.cancelled() else answer.result().reply
            if reply.outcome == AncestorReply.OVER_LIMIT and reply.limit != "payload_bytes":
                self._refusals[subject_of(request)] = reply

    async def send(self, request: AncestorRequest, value: Payload) -> None:
        """Wait until the parent has ``request``. If it cannot, that comes back as a reply."""
        try:
            await send_up(self._run, request, value)
        except LimitError as error:
            self.receive(refusal_of(request, error), NO_VALUE)
        except DetachedError as error:
            self.receive(error.reply, NO_VALUE)


def check_room(run: Run, request: AncestorRequest, size: int = 0) -> None:
    """Raise ``LimitError`` if this run should make, pass on or answer no more requests."""
    subject = subject_of(request)
    what = f"using {subject.name} {_ACROSS}"
    budget = run.part(Budget)
    budget.check_room(what, shares.ANCESTOR_CALLS, size=size)
    if not budget.has_room_for_signals(shares.ANCESTOR_CALLS):
        raise LimitError(
            f"{what} could take workflow {run.info.workflow_id!r} past its limit of "
            f"{budget.limits.signals:,} signals: {subject.advice}",
            limit="signals",
        )


def is_refused_call(error: BaseException) -> TypeGuard[LimitError]:
    """Whether ``check_room`` has raised ``error``, in whichever workflow."""
    return isinstance(error, LimitError) and f" {_ACROSS} could take " in error.message


async def send_up(run: Run, request: AncestorRequest, value: Payload) -> None:
    """Pass a request to the parent workflow. Raises ``LimitError`` if that takes no more.

    Raises ``DetachedError`` if it has closed.
    """
    assert run.info.parent is not None
    parent_id = run.info.parent.workflow_id
    request.via, request.via_workflow_id = run.part(LocalTree).top.path, run.info.workflow_id
    try:
        await signals.send(parent_id, ANCESTOR_REQUEST.of(request, value))
    except FailureError as error:
        if compat.says_workflow_not_found(error) and ReplayGate.THREADS.is_open():
            raise DetachedError(
                detached_reply(request, f"its parent {parent_id!r} has closed")
            ) from None
        subject = subject_of(request)
        raise LimitError(
            f"workflow {parent_id!r} takes no more signals, so {subject.name} "
            f"is out of reach ({error}): {subject.advice}",
            limit="signals",
        ) from None


def refusal_of(request: AncestorRequest, error: LimitError) -> AncestorReply:
    """Make the reply that raises ``error`` in the caller."""
    return AncestorReply(
        id=request.id, outcome=AncestorReply.OVER_LIMIT, limit=error.limit, message=error.message
    )


def detached_reply(request: AncestorRequest, why: str) -> AncestorReply:
    """Make the reply to a request that came up through a workflow which has left the tree."""
    message = (
        f"{subject_of(request).name} is out of reach: workflow {request.via_workflow_id!r} is no "
        f"longer thread {request.via}, as {why}. This follows a reset of either workflow"
    )
    return AncestorReply(id=request.id, outcome=AncestorReply.UNDECLARED, message=message)
