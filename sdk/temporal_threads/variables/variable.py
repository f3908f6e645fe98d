"""Variables that a thread shares with its descendants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

from temporalio import workflow
from temporalio.api.common.v1 import Payload

from temporal_threads.errors import VariableScopeError
from temporal_threads.proto.threads_pb2 import AncestorReply, AncestorRequest
from temporal_threads.runtime.driver import WaitReason, checkpoint, waiting_for
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import current_run
from temporal_threads.runtime.text import clip
from temporal_threads.runtime.waiting import park
from temporal_threads.runtime.workload import Workload
from temporal_threads.threads.cells import Cell
from temporal_threads.threads.child.ancestor_client import AncestorClient, Answer
from temporal_threads.threads.child.messages import NO_VALUE
from temporal_threads.threads.failures import error_named
from temporal_threads.threads.tree import AnyThread, current_scope, scope_of_caller
from temporal_threads.variables.value_type import ValueType

T = TypeVar("T")

_WRITES = (AncestorRequest.SET, AncestorRequest.ADD, AncestorRequest.SWAP)


class Variable(Generic[T]):
    """A typed key for a value that one thread owns and all its descendants can use.

    Make it at module level. Each use finds the nearest thread, from the caller up through child
    workflows, that has declared the name; with none, it raises ``VariableScopeError``.
    Operations are atomic, and values are copied in and out through the payload converter.
    A write that has begun is completed, and a cancel is then raised at the next await.
    """

    @overload
    def __init__(self, name: str, type: type[T]) -> None: ...

    @overload
    def __init__(self, name: str, type: Any) -> None: ...

    def __init__(self, name: str, type: Any) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(
                f'a Variable needs a name and a type, as in Variable("n", int): {name!r}'
            )
        self.name = name
        self._type: ValueType[T] = ValueType(name, type)

    def __repr__(self) -> str:
        return f"Variable({self.name!r})"

    def declare(self, value: T) -> None:
        """Give the current thread a variable of its own, which hides any ancestor's."""
        thread = current_scope().thread
        if self.name in thread.cells:
            raise RuntimeError(
                f"{thread.info} has already declared variable {self.name!r}: change it with set()"
            )
        thread.declare(self.name, self._type.dump(thread.tree, value), self._type.hint)

    def peek(self) -> T:
        """Give the value without waiting. Its owner must be in this workflow.

        In a query or a ``wait_condition`` predicate it looks from the run method's thread.
        """
        thread = scope_of_caller(current_run()).thread
        cell = thread.find_cell(self.name)
        if cell is not None:
            return self._type.load(thread.tree, cell.payload)
        if not thread.tree.run_method_began:
            raise VariableScopeError(
                f"variable {self.name!r} is not declared yet, as the run method has not begun, and "
                "peek() cannot wait: declare it in __init__, or use await get()",
                variable=self.name,
            )
        if thread.tree.start is None:
            raise self._undeclared(thread)
        raise VariableScopeError(
            f"variable {self.name!r} is not declared in this child workflow, and peek() looks no "
            "further: use await get()",
            variable=self.name,
        )

    async def get(self) -> T:
        """Give a copy of the value."""
        thread, cell = await self._find()
        if cell is not None:
            return self._type.load(thread.tree, cell.payload)
        answer = await self._ask_owner(thread, AncestorRequest.GET)
        return self._type.load(thread.tree, answer.value)

    async def set(self, value: T) -> None:
        """Replace the value with a copy of ``value``."""
        thread, cell = await self._find()
        payload = self._type.dump(thread.tree, value)
        if cell is not None:
            cell.store(payload)
        else:
            await self._ask_owner(thread, AncestorRequest.SET, payload)

    async def add(self, delta: T) -> T:
        """Replace the value with ``value + delta``, and give the result.

        The owner does the sum, so it costs one message however many threads contend.
        """
        thread, cell = await self._find()
        payload = self._type.dump(thread.tree, delta)
        if cell is None:
            answer = await self._ask_owner(thread, AncestorRequest.ADD, payload)
            return self._type.load(thread.tree, answer.value)
        cell.store(self._type.sum(thread.tree, cell.payload, payload))
        return self._type.load(thread.tree, cell.payload)

    async def update(self, change: Callable[[T], T]) -> T:
        """Replace the value with ``change(value)``, and give the result.

        ``change`` may run more than once, so it should do nothing else. If it raises, the value
        stays as it was.
        """
        thread, cell = await self._find()
        tree = thread.tree
        if cell is not None:
            cell.store(self._type.dump(tree, change(self._type.load(tree, cell.payload))))
            return self._type.load(tree, cell.payload)
        reply, current = await self._ask_owner(thread, AncestorRequest.GET)
        while True:
            value = self._type.load(tree, current)
            try:
                payload = self._type.dump(tree, change(value))
                checkpoint(thread.run)
            except BaseException:
                if reply.outcome == AncestorReply.CONFLICT:
                    # Other callers are queued behind this one's turn to try again.
                    give_up = AncestorRequest(operation=AncestorRequest.PASS, variable=self.name)
                    thread.run.part(AncestorClient).notify(give_up)
                raise
            reply, current = await self._ask_owner(
                thread, AncestorRequest.SWAP, payload, reply.version
            )
            if reply.outcome == AncestorReply.DONE:
                return self._type.load(tree, payload)

    async def wait_until(self, holds: Callable[[T], object]) -> T:
        """Wait until ``holds(value)`` is true, and give that value.

        A value that is overwritten before the waiter looks again can be missed, so wait for
        something that stays true, such as ``n >= 10``.
        """
        version = None
        while True:
            thread, cell = await self._find()
            if cell is None:
                operation = AncestorRequest.GET if version is None else AncestorRequest.WATCH
                reply, payload = await self._ask_owner(thread, operation, version=version or "")
                version = reply.version
            else:
                payload = cell.payload
            value = self._type.load(thread.tree, payload)
            if holds(value):
                return value
            if cell is not None:
                await park(thread.run, [(cell.changed, None)], reason=self._wait_reason)

    async def _find(self) -> tuple[AnyThread, Cell | None]:
        """Give the calling thread and the variable's cell, or None if it may be further up."""
        thread = current_scope().thread
        await thread.run.part(Workload).wait_for_rest_to_end()
        checkpoint(thread.run)
        cell = thread.find_cell(self.name)
        if cell is None and not thread.tree.run_method_began and ReplayGate.THREADS.is_open():
            # This is a handler of the first workflow task, and the run method may declare it yet.
            await thread.tree.wait_for_run_method()
            cell = thread.find_cell(self.name)
        if cell is None and thread.tree.start is None:
            raise self._undeclared(thread)
        return thread, cell

    async def _ask_owner(
        self,
        thread: AnyThread,
        operation: AncestorRequest.Operation,
        operand: Payload = NO_VALUE,
        version: str = "",
    ) -> Answer:
        """Have the variable's owner, which is in a workflow further up, carry out an operation."""
        with waiting_for(thread.run, self._wait_reason):
            answer = await thread.run.part(AncestorClient).call(
                AncestorRequest(operation=operation, variable=self.name, version=version),
                operand,
                changes_state=operation in _WRITES,
                waits_long=operation == AncestorRequest.WATCH,
            )
        if answer.reply.outcome == AncestorReply.UNDECLARED:
            if answer.reply.message:
                raise VariableScopeError(answer.reply.message, variable=self.name)
            raise self._undeclared(thread)
        if answer.reply.outcome == AncestorReply.RAISED:
            text = workflow.payload_converter().from_payload(answer.value, str)
            raise error_named(answer.reply.message, text)
        return answer

    def _wait_reason(self) -> WaitReason:
        return WaitReason("variable", f"variable {clip(self.name)!r}")

    def _undeclared(self, thread: AnyThread) -> VariableScopeError:
        return VariableScopeError(
            f"neither {thread.info} nor any of its ancestors has declared variable {self.name!r}: "
            "a thread sees its own variables and its ancestors', not its children's or siblings'",
            variable=self.name,
        )
