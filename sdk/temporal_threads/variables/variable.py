"""Variables that a thread shares with its descendants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

from temporal_threads.errors import VariableScopeError
from temporal_threads.proto.threads_pb2 import VariableReply, VariableRequest
from temporal_threads.runtime.driver import checkpoint
from temporal_threads.runtime.run import current_run
from temporal_threads.runtime.waiting import park
from temporal_threads.threads.cell import Cell, ValueType, find_cell
from temporal_threads.threads.tree import ThreadNode, here, look_here
from temporal_threads.variables.client import VariableClient, undeclared

T = TypeVar("T")


class Variable(Generic[T]):
    """A typed key for a value that one thread owns and all its descendants can use.

    Make it at module level. Each use finds the nearest thread, from the caller up through child
    workflows, that has declared the name; with none, it raises ``VariableScopeError``.
    Operations are atomic, and values are copied in and out through the payload converter.
    A write that has begun is seen through, and a cancel then lands at the next await.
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
        thread = here().thread
        if self.name in thread.variables:
            raise RuntimeError(
                f"{thread.info} has already declared variable {self.name!r}: change it with set()"
            )
        thread.declare(self.name, Cell(thread, self._type, self._type.dump(thread.tree, value)))

    def peek(self) -> T:
        """The value, without waiting, if its owner is in this workflow.

        In a query or a ``wait_condition`` predicate it looks from the run method's thread.
        """
        thread = look_here(current_run()).thread
        cell = find_cell(thread, self.name)
        if cell is not None:
            return self._type.load(thread.tree, cell.payload)
        if thread.tree.start is None:
            raise undeclared(thread, self.name)
        raise VariableScopeError(
            f"variable {self.name!r} is not declared in this child workflow, and peek() looks no "
            "further: use await get()",
            variable=self.name,
        )

    async def get(self) -> T:
        thread, cell = self._find()
        if cell is not None:
            return self._type.load(thread.tree, cell.payload)
        _, value = await self._ask(thread, VariableRequest.GET)
        return value

    async def set(self, value: T) -> None:
        thread, cell = self._find()
        payload = self._type.dump(thread.tree, value)
        if cell is not None:
            cell.store(payload)
        else:
            await thread.run.part(VariableClient).ask(
                thread, self.name, VariableRequest.SET, payload
            )

    async def add(self, delta: T) -> T:
        """Replace the value with ``value + delta``, and give the result.

        The owner does the sum, so it costs one message however many threads contend.
        """
        thread, cell = self._find()
        payload = self._type.dump(thread.tree, delta)
        if cell is None:
            _, value = await self._ask(thread, VariableRequest.ADD, payload)
            return value
        cell.store(self._type.sum(thread.tree, cell.payload, payload))
        return self._type.load(thread.tree, cell.payload)

    async def update(self, change: Callable[[T], T]) -> T:
        """Replace the value with ``change(value)``, and give the result.

        ``change`` may run more than once, so it should do nothing else. If it raises, the value
        stays as it was.
        """
        thread, cell = self._find()
        tree = thread.tree
        if cell is not None:
            cell.store(self._type.dump(tree, change(self._type.load(tree, cell.payload))))
            return self._type.load(tree, cell.payload)
        client = thread.run.part(VariableClient)
        reply, value = await self._ask(thread, VariableRequest.GET)
        while True:
            try:
                payload = self._type.dump(tree, change(value))
                checkpoint(thread.run)
            except BaseException:
                if reply.outcome == VariableReply.CONFLICT:
                    client.give_up_turn(self.name)
                raise
            reply, newer = await client.ask(
                thread, self.name, VariableRequest.SWAP, payload, reply.version
            )
            if reply.outcome == VariableReply.DONE:
                return self._type.load(tree, payload)
            value = self._type.load(tree, newer)

    async def wait_until(self, holds: Callable[[T], object]) -> T:
        """Wait until ``holds(value)`` is true, and give that value.

        A value that is overwritten before the waiter looks again can be missed, so wait for
        something that stays true, such as ``n >= 10``.
        """
        version = None
        while True:
            thread, cell = self._find()
            if cell is None:
                operation = VariableRequest.GET if version is None else VariableRequest.WATCH
                reply, value = await self._ask(thread, operation, version=version or "")
                version = reply.version
            else:
                value = self._type.load(thread.tree, cell.payload)
            if holds(value):
                return value
            if cell is not None:
                await park(thread.run, [(cell.changed, None)])

    def _find(self) -> tuple[ThreadNode[Any], Cell | None]:
        """The caller, and the variable unless it is for a workflow further up to find."""
        thread = here().thread
        checkpoint(thread.run)
        cell = find_cell(thread, self.name)
        if cell is None and thread.tree.start is None:
            raise undeclared(thread, self.name)
        return thread, cell

    async def _ask(
        self,
        thread: ThreadNode[Any],
        operation: VariableRequest.Operation,
        operand: Any = None,
        version: str = "",
    ) -> tuple[VariableReply, T]:
        client = thread.run.part(VariableClient)
        reply, payload = await client.ask(thread, self.name, operation, operand, version)
        return reply, self._type.load(thread.tree, payload)
