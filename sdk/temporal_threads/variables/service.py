"""Carrying out what child workflows ask of the variables that this run owns."""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from temporalio import workflow
from temporalio.api.common.v1 import Payload

from temporal_threads.errors import LimitError
from temporal_threads.proto.threads_pb2 import AncestorReply, AncestorRequest
from temporal_threads.runtime.budget import SIGNAL_EVENTS, Budget
from temporal_threads.runtime.place import outside_threads
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import park
from temporal_threads.threads.cells import Cell
from temporal_threads.threads.child.ancestor_server import AncestorServer
from temporal_threads.threads.tree import AnyThread, LocalTree
from temporal_threads.threads.value_type import ValueType
from temporal_threads.variables import lists, writing

_TURN_SECONDS = 5.0


class _CallersMistakeError(Exception):
    """A change has raised this error's cause, which the caller is to raise in its turn."""


@contextmanager
def _blaming_the_caller() -> Iterator[None]:
    try:
        yield
    except LimitError:
        raise
    except Exception as error:
        raise _CallersMistakeError from error


class _Contenders:
    """The callers whose swap of one variable came too late, and who are to try again.

    They are told one at a time. If all were told at once, n of them would need n * n tries.
    """

    def __init__(self) -> None:
        self.waiting: deque[AncestorRequest] = deque()
        self.turn: AncestorRequest | None = None
        self.timer: asyncio.TimerHandle | None = None


class VariableService:
    """The owner's side of a variable that is used from child workflows."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._server = run.part(AncestorServer)
        self._budget = run.part(Budget)
        self._contenders: defaultdict[Cell, _Contenders] = defaultdict(_Contenders)

    def serve(self, via: AnyThread, request: AncestorRequest, operand: Payload) -> bool:
        """Act on ``request`` if ``via`` or one of its ancestors here has declared the variable."""
        cell = via.find_cell(request.variable)
        if cell is None:
            return False
        try:
            self._carry_out(via, cell, request, operand)
        except _CallersMistakeError as mistake:
            # The caller's mistake must not stop the owner. The error's text may quote a value, so
            # it is sent as a payload, which passes the codec.
            error = mistake.__cause__
            reply = AncestorReply(outcome=AncestorReply.RAISED, message=type(error).__name__)
            self._server.reply(request, reply, workflow.payload_converter().to_payload(str(error)))
        return True

    def _carry_out(
        self, via: AnyThread, cell: Cell, request: AncestorRequest, operand: Payload
    ) -> None:
        match request.operation:
            case AncestorRequest.WATCH if request.version == cell.version:
                self._run.spawn_system_task(self._reply_on_change(cell, request))
            case AncestorRequest.GET | AncestorRequest.WATCH:
                self._reply_with_value(cell, request)
            case AncestorRequest.SET:
                self._write(writing.store, via, request, operand)
            case AncestorRequest.APPEND:
                self._write(writing.append, via, request, operand)
            case AncestorRequest.ADD:
                self._add(via, cell, request, operand)
            case AncestorRequest.SWAP | AncestorRequest.PASS:
                self._swap(via, cell, request, operand)
            case _:
                raise NotImplementedError(
                    "a child workflow sent a variable request that this worker does not know: "
                    "upgrade temporal-threads here"
                )

    async def _reply_on_change(self, cell: Cell, request: AncestorRequest) -> None:
        if request.version == cell.version:
            reservation = self._budget.reserve(events=SIGNAL_EVENTS)
            await park(self._run, [(cell.changed, None)])
            reservation.release()
        self._reply_with_value(cell, request)

    def _write(
        self,
        write: Callable[[AnyThread, str, Payload], None],
        via: AnyThread,
        request: AncestorRequest,
        value: Payload,
    ) -> None:
        with _blaming_the_caller():
            write(via, request.variable, value)
        self._server.reply(request, AncestorReply(outcome=AncestorReply.DONE))

    def _add(self, via: AnyThread, cell: Cell, request: AncestorRequest, delta: Payload) -> None:
        holder = f"variable {request.variable!r}"
        with _blaming_the_caller():
            total = ValueType[object](holder, cell.hint).sum(via.tree, cell.payload, delta)
            self._budget.check_payload(total.ByteSize(), f"the value of {holder}")
            writing.store(via, request.variable, total)
        self._reply_with_value(cell, request)

    def _swap(self, via: AnyThread, cell: Cell, request: AncestorRequest, operand: Payload) -> None:
        contenders = self._contenders[cell]
        if contenders.turn is not None and contenders.turn.caller == request.caller:
            contenders.turn = None
        try:
            if request.operation == AncestorRequest.SWAP:
                if request.version == cell.version:
                    self._write(writing.store, via, request, operand)
                else:
                    contenders.waiting.append(request)
        finally:
            self._give_turn(cell)

    def _give_turn(self, cell: Cell) -> None:
        contenders = self._contenders[cell]
        if contenders.turn is None and contenders.waiting:
            contenders.turn = contenders.waiting.popleft()
            self._reply_with_value(cell, contenders.turn, AncestorReply.CONFLICT)
        if contenders.waiting and contenders.timer is None:
            with outside_threads():
                contenders.timer = self._run.loop.call_later(
                    _TURN_SECONDS, self._end_turn, cell, contenders.turn
                )

    def _end_turn(self, cell: Cell, turn: AncestorRequest | None) -> None:
        """Move on, so that a caller that was terminated or paused does not hold up the rest."""
        contenders = self._contenders[cell]
        contenders.timer = None
        if contenders.turn is turn:
            contenders.turn = None
        self._give_turn(cell)

    def _reply_with_value(
        self,
        cell: Cell,
        request: AncestorRequest,
        outcome: AncestorReply.ReplyOutcome = AncestorReply.DONE,
    ) -> None:
        new_items = cell.appended_since(request.version) if request.takes_new_items else []
        tree = self._run.part(LocalTree)
        value = lists.join(tree, cell.hint, new_items) if new_items else cell.payload
        size, what = value.ByteSize(), f"the value of variable {request.variable!r}"
        try:
            self._budget.check_payload(size, what)
            # An addition has been made by now, so its caller must not be told that it was refused.
            if request.operation != AncestorRequest.ADD:
                self._budget.admit(what, size=size)
        except LimitError as error:
            self._server.refuse(request, error)
            return
        reply = AncestorReply(outcome=outcome, version=cell.version)
        reply.only_new_items, reply.unchecked = bool(new_items), cell.awaits_declaration
        self._server.reply(request, reply, value)
