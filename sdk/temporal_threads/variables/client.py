"""Using a variable whose owner is in a workflow further up.

A request is a signal command, so it leaves exactly once, when its workflow task commits. It goes
up one workflow at a time, since any ancestor may have declared the name by then.
"""

from __future__ import annotations

import asyncio
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import FailureError

from temporal_threads.errors import LimitError, VariableScopeError
from temporal_threads.proto.threads_pb2 import VariableReply, VariableRequest
from temporal_threads.runtime import wire
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import resolve, wait_deferring_cancel
from temporal_threads.threads.failures import error_named
from temporal_threads.threads.tree import ThreadNode, Tree

REQUEST_SIGNAL = "temporal-threads.variable-request"
REPLY_SIGNAL = "temporal-threads.variable-reply"

NO_VALUE = Payload(metadata={"encoding": b"binary/null"})

# Variables give way well before anything else does, so that the owner can still finish.
_SHARE = 0.8
# Even a refusal takes some of the owner's history, so a burst must not arrive all at once.
_MAX_IN_FLIGHT = 16
_Answer = asyncio.Future[tuple[VariableReply, Payload]]
_WRITES = (VariableRequest.SET, VariableRequest.ADD, VariableRequest.SWAP)


def undeclared(thread: ThreadNode[Any], name: str) -> VariableScopeError:
    return VariableScopeError(
        f"neither {thread.info} nor any of its ancestors has declared variable {name!r}: a "
        "thread sees its own variables and its ancestors', not its children's or siblings'",
        variable=name,
    )


def check_room(run: Run, name: str) -> None:
    """Raise ``LimitError`` if this run should take part in no more variable traffic."""
    what = f"using variable {name!r} across workflows"
    budget = run.part(Budget)
    budget.check_history(what, share=_SHARE)
    if run.signals_received > budget.limits.signals * _SHARE:
        raise LimitError(
            f"{what} could take workflow {run.info.workflow_id!r} past its limit of "
            f"{budget.limits.signals:,} signals: gather changes and write them less often",
            limit="signals",
        )


async def send_up(run: Run, request: VariableRequest, operand: Payload) -> None:
    """Pass a request to the parent workflow. Raises ``LimitError`` if it takes no more."""
    assert run.info.parent is not None
    request.via = run.part(Tree).top.path
    parent = workflow.get_external_workflow_handle(run.info.parent.workflow_id)
    try:
        await parent.signal(REQUEST_SIGNAL, args=[wire.encode(request), RawValue(operand)])
    except FailureError as error:
        # Had the parent closed, this run would have been terminated with it.
        raise LimitError(
            f"workflow {parent.id!r} takes no more signals, so variable {request.variable!r} "
            f"is out of reach ({error}): gather changes and write them less often",
            limit="signals",
        ) from None


class VariableClient:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._replies: dict[str, _Answer] = {}
        self._in_flight = asyncio.Semaphore(_MAX_IN_FLIGHT)
        # Asking again would only use up the room that the refusal was meant to keep.
        self._refusals: dict[str, VariableReply] = {}

    async def ask(
        self,
        thread: ThreadNode[Any],
        name: str,
        operation: VariableRequest.Operation,
        operand: Payload | None = None,
        version: str = "",
    ) -> tuple[VariableReply, Payload]:
        run = self._run
        check_room(run, name)
        operand = operand or NO_VALUE
        run.part(Budget).check_payload(operand.ByteSize(), f"the value for variable {name!r}")
        request = self._request(name, operation)
        request.version = version
        answer = self._replies[request.id] = run.loop.create_future()
        run.spawn_system_task(self._exchange(request, operand, answer))
        try:
            reply, value = await (
                wait_deferring_cancel(run, answer) if operation in _WRITES else answer
            )
        finally:
            del self._replies[request.id]
        if reply.outcome == VariableReply.UNDECLARED:
            raise undeclared(thread, name)
        if reply.outcome == VariableReply.OVER_LIMIT:
            raise LimitError(reply.message, limit=reply.limit)
        if reply.outcome == VariableReply.RAISED:
            text = workflow.payload_converter().from_payload(value, str)
            raise error_named(reply.message, text)
        return reply, value

    def give_up_turn(self, name: str) -> None:
        if self._run.alive():
            self._run.spawn_system_task(
                self._send(self._request(name, VariableRequest.PASS), NO_VALUE)
            )

    def on_reply(self, reply: VariableReply, value: Payload) -> None:
        if reply.id in self._replies:
            resolve(self._replies[reply.id], (reply, value))

    def _request(self, name: str, operation: VariableRequest.Operation) -> VariableRequest:
        return VariableRequest(
            id=workflow.uuid4().hex,
            operation=operation,
            variable=name,
            caller=self._run.info.workflow_id,
        )

    async def _exchange(self, request: VariableRequest, operand: Payload, answer: _Answer) -> None:
        async with self._in_flight:
            if refusal := self._refusals.get(request.variable):
                resolve(answer, (refusal, NO_VALUE))
            if answer.done():
                return
            await self._send(request, operand)
            if request.operation == VariableRequest.WATCH:
                return
            await asyncio.wait([answer])
            reply = VariableReply() if answer.cancelled() else answer.result()[0]
            if reply.outcome == VariableReply.OVER_LIMIT and reply.limit != "payload_bytes":
                self._refusals[request.variable] = reply

    async def _send(self, request: VariableRequest, operand: Payload) -> None:
        try:
            await send_up(self._run, request, operand)
        except LimitError as error:
            self.on_reply(refusal_for(request, error), NO_VALUE)


def refusal_for(request: VariableRequest, error: LimitError) -> VariableReply:
    return VariableReply(
        id=request.id, outcome=VariableReply.OVER_LIMIT, limit=error.limit, message=error.message
    )
