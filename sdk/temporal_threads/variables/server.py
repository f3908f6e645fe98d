"""Answering the variable requests of child workflows."""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from temporal_threads.errors import LimitError
from temporal_threads.proto.threads_pb2 import VariableReply, VariableRequest
from temporal_threads.runtime import wire
from temporal_threads.runtime.budget import SIGNAL_EVENTS, Budget
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import park
from temporal_threads.threads.cell import Cell, ValueType, find_cell
from temporal_threads.threads.child.link import signal_quietly
from temporal_threads.threads.tree import Tree
from temporal_threads.variables.client import (
    NO_VALUE,
    REPLY_SIGNAL,
    check_room,
    refusal_for,
    send_up,
)

_TURN_SECONDS = 5.0


class _Contenders:
    """Callers whose swap came too late. Told all at once, n of them would need n * n tries."""

    def __init__(self) -> None:
        self.waiting: deque[VariableRequest] = deque()
        self.turn: VariableRequest | None = None
        self.timer: asyncio.TimerHandle | None = None


class VariableServer:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._tree = run.part(Tree)
        self._budget = run.part(Budget)
        self._contenders: defaultdict[Cell, _Contenders] = defaultdict(_Contenders)

    def on_request(self, request: VariableRequest, operand: Payload) -> None:
        link = self._tree.links.get(request.via)
        cell = find_cell(link.thread, request.variable) if link else None
        try:
            check_room(self._run, request.variable)
            if cell is not None:
                self._apply(cell, request, operand)
            elif link and self._tree.start:
                self._run.spawn_system_task(self._pass_up(request, operand))
            else:
                self._send(request, VariableReply(id=request.id, outcome=VariableReply.UNDECLARED))
        except LimitError as error:
            self._send(request, refusal_for(request, error))

    async def _pass_up(self, request: VariableRequest, operand: Payload) -> None:
        try:
            await send_up(self._run, request, operand)
        except LimitError as error:
            self._send(request, refusal_for(request, error))

    def _apply(self, cell: Cell, request: VariableRequest, operand: Payload) -> None:
        match request.operation:
            case VariableRequest.WATCH if request.version == cell.version:
                self._run.spawn_system_task(self._reply_on_change(cell, request))
            case VariableRequest.GET | VariableRequest.WATCH:
                self._send_value(cell, request)
            case VariableRequest.SET:
                cell.store(operand)
                self._send(request, VariableReply(id=request.id, outcome=VariableReply.DONE))
            case VariableRequest.ADD:
                self._add(cell, request, operand)
            case VariableRequest.SWAP | VariableRequest.PASS:
                self._swap(cell, request, operand)
            case _:
                raise NotImplementedError(
                    "a child workflow sent a variable request that this worker does not know: "
                    "upgrade temporal-threads here"
                )

    async def _reply_on_change(self, cell: Cell, request: VariableRequest) -> None:
        if request.version == cell.version:
            self._budget.promised_events += SIGNAL_EVENTS
            await park(self._run, [(cell.changed, None)])
            self._budget.promised_events -= SIGNAL_EVENTS
        self._send_value(cell, request)

    def _add(self, cell: Cell, request: VariableRequest, delta: Payload) -> None:
        value_type = cell.type or ValueType(request.variable, None)
        try:
            total = value_type.sum(self._tree, cell.payload, delta)
        except Exception as error:
            # The caller's mistake must not stop the owner. Its text may quote a value, so it
            # goes where the codec sees it.
            reply = VariableReply(
                id=request.id, outcome=VariableReply.RAISED, message=type(error).__name__
            )
            self._send(request, reply, workflow.payload_converter().to_payload(str(error)))
            return
        self._budget.check_payload(total.ByteSize(), f"the value of variable {request.variable!r}")
        cell.store(total)
        self._send_value(cell, request)

    def _swap(self, cell: Cell, request: VariableRequest, operand: Payload) -> None:
        contenders = self._contenders[cell]
        if contenders.turn is not None and contenders.turn.caller == request.caller:
            contenders.turn = None
        if request.operation == VariableRequest.SWAP:
            if request.version == cell.version:
                cell.store(operand)
                self._send(request, VariableReply(id=request.id, outcome=VariableReply.DONE))
            else:
                contenders.waiting.append(request)
        self._give_turn(cell)

    def _give_turn(self, cell: Cell) -> None:
        contenders = self._contenders[cell]
        if contenders.turn is None and contenders.waiting:
            contenders.turn = contenders.waiting.popleft()
            self._send_value(cell, contenders.turn, VariableReply.CONFLICT)
        if contenders.waiting and contenders.timer is None:
            contenders.timer = self._run.loop.call_later(
                _TURN_SECONDS, self._end_turn, cell, contenders.turn
            )

    def _end_turn(self, cell: Cell, turn: VariableRequest | None) -> None:
        """A caller that was terminated or paused in its turn must not hold up the rest."""
        contenders = self._contenders[cell]
        contenders.timer = None
        if contenders.turn is turn:
            contenders.turn = None
        self._give_turn(cell)

    def _send_value(
        self,
        cell: Cell,
        request: VariableRequest,
        outcome: VariableReply.Outcome = VariableReply.DONE,
    ) -> None:
        size, what = cell.payload.ByteSize(), f"the value of variable {request.variable!r}"
        try:
            self._budget.check_payload(size, what)
            if request.operation != VariableRequest.ADD:
                self._budget.check_history(what, size=size)
        except LimitError as error:
            self._send(request, refusal_for(request, error))
            return
        reply = VariableReply(id=request.id, outcome=outcome, version=cell.version)
        self._send(request, reply, cell.payload)

    def _send(
        self, request: VariableRequest, reply: VariableReply, value: Payload = NO_VALUE
    ) -> None:
        if request.operation == VariableRequest.PASS:
            return
        # Replies may queue for several tasks, and the history has to take them all.
        size = value.ByteSize()
        self._budget.promised_bytes += size
        self._budget.promised_events += SIGNAL_EVENTS

        async def send() -> None:
            await signal_quietly(request.caller, REPLY_SIGNAL, wire.encode(reply), RawValue(value))
            self._budget.promised_bytes -= size
            self._budget.promised_events -= SIGNAL_EVENTS

        self._run.spawn_system_task(send())
