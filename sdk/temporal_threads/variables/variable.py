"""Variables that a thread shares with its descendants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import SearchAttributeKey

from temporal_threads import compat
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
from temporal_threads.threads.value_type import ValueType
from temporal_threads.variables import carrying, lists, writing

T = TypeVar("T")
Item = TypeVar("Item")

_WRITES = (AncestorRequest.SET, AncestorRequest.ADD, AncestorRequest.APPEND, AncestorRequest.SWAP)


class Variable(Generic[T]):
    """A typed key for a value that one thread owns, and that all its descendants can use.

    Create it at module level, and call ``declare`` in the thread that is to own the value. Each use
    finds the nearest thread that has declared the name, from the caller upwards and through child
    workflows. If there is none, it raises ``VariableScopeError``. So does a use from a child
    workflow that a reset has removed from its parent's tree.

    - Operations are atomic and linearizable. Each is applied exactly once through replay, retried
      tasks and worker restarts. A child workflow that is retried as a whole writes again.
    - Values are copied in and out through the payload converter, and keep their type. A value that
      the converter would not give back unchanged, such as pydantic's ``SecretStr``, raises
      ``TypeError``. That error names types, and never quotes the value.
    - A write that raises leaves the value as it was. A write that has begun is completed, and a
      cancel is raised at the next await.
    - A handler that starts before the run method, as with signal-with-start, waits for the
      variables that the run method declares before its first await.
    - A use from a child workflow raises ``LimitError`` once a workflow on the way to the owner has
      used 80% of its history or its signals.

    Args:
        name: The name by which the variable is found.
        type: The type of its value, such as ``int``, ``list[str]`` or a dataclass.
        carry: Keep the value across its owner's continue-as-new. A thread's carried variables may
            take 1 MiB together, and a write past that raises ``LimitError``.
        migrate: Converts a carried value that does not fit ``type``, because the code has changed.
            It gets the old value as plain data, such as a ``dict``. It needs ``carry=True``.
        secret: Have ``tree`` show ``<secret>`` instead of the value. Only a payload codec keeps the
            value out of histories and memos.
        search_attribute: A registered search attribute, which the owner's workflow keeps equal to
            the value. ``None`` and an empty list unset it, and an enum gives its value. A write
            that does not suit the attribute's type raises ``TypeError``, and one over 2 KiB raises
            ``LimitError``. Writes with no wait between them add one history event. A ``secret``
            variable cannot have one.
    """

    @overload
    def __init__(
        self,
        name: str,
        type: type[T],
        *,
        carry: bool = False,
        migrate: Callable[[Any], T] | None = None,
        secret: bool = False,
        search_attribute: SearchAttributeKey[Any] | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self,
        name: str,
        type: Any,
        *,
        carry: bool = False,
        migrate: Callable[[Any], T] | None = None,
        secret: bool = False,
        search_attribute: SearchAttributeKey[Any] | None = None,
    ) -> None: ...

    def __init__(
        self,
        name: str,
        type: Any,
        *,
        carry: bool = False,
        migrate: Callable[[Any], T] | None = None,
        secret: bool = False,
        search_attribute: SearchAttributeKey[Any] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(
                f'a Variable needs a name and a type, as in Variable("n", int): {name!r}'
            )
        if not isinstance(search_attribute, SearchAttributeKey | None):
            raise TypeError(
                "search_attribute must be a key, such as SearchAttributeKey.for_int(...), not "
                f"{search_attribute!r}"
            )
        if secret and search_attribute is not None:
            raise ValueError(
                f"variable {name!r} cannot be secret, as anyone sees search attributes"
            )
        if migrate is not None and not carry:
            raise ValueError(f"variable {name!r} has migrate=, which is only for carry=True")
        self.name = name
        """The name by which the variable is found."""
        self._type: ValueType[T] = ValueType(f"variable {name!r}", type)
        self._carry = carry
        self._migrate = migrate
        self._secret = secret
        self._search_attribute = search_attribute

    def __repr__(self) -> str:
        return f"Variable({self.name!r})"

    def declare(self, value: T) -> None:
        """Make the current thread the owner of a new variable, which starts with ``value``.

        The new variable hides any of the same name in an ancestor. If the variable was carried
        across continue-as-new, it keeps the carried value, and ``value`` is ignored.

        Raises:
            RuntimeError: This thread has already declared the name, or the variable has
                ``carry=True`` and this thread cannot continue as new.
        """
        thread = current_scope().thread
        earlier = thread.cells.get(self.name)
        if earlier is not None and not earlier.awaits_declaration:
            raise RuntimeError(
                f"{thread.info} has already declared variable {self.name!r}: change it with set()"
            )
        payload = self._type.dump(thread.tree, value)
        if self._carry:
            carrying.check_may_carry(thread, self.name)
        if self._carry and earlier is not None:
            with carrying.waiting_for_a_fix_on_error():
                self._declare(thread, self._carried_value(thread, earlier.payload))
        else:
            self._declare(thread, payload)

    def _declare(self, thread: AnyThread, payload: Payload) -> None:
        cell = Cell(thread.path, payload, self._type.hint)
        cell.carried, cell.secret = self._carry, self._secret
        cell.search_attribute = self._search_attribute
        writing.declare(thread, self.name, cell)
        if thread is thread.tree.top and thread.tree.run_method_began and compat.takes_updates():
            # Only the gate's marker is wanted. If this task sent no command, a later update could
            # be merged into it, and would start before this declaration, though not on replay.
            ReplayGate.EARLY_HANDLERS.is_open()

    def peek(self) -> T:
        """Return a copy of the value without waiting, for code that cannot await.

        In a query or a ``wait_condition`` predicate, the search starts from the run method's
        thread. Declare the variable in ``__init__`` if it may be read before the run method begins.

        Raises:
            VariableScopeError: The variable is not declared yet, or its owner is in another
                workflow.
        """
        thread = scope_of_caller(current_run()).thread
        cell = thread.find_cell(self.name)
        if cell is not None:
            payload = cell.payload
            if cell.awaits_declaration:
                payload = self._carried_value(thread, payload)
            return self._type.load(thread.tree, payload)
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
        """Return a copy of the value."""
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
            writing.store(thread, self.name, payload)
        else:
            await self._ask_owner(thread, AncestorRequest.SET, payload)

    async def add(self, delta: T) -> T:
        """Replace the value with ``value + delta``, and return the new value.

        ``delta`` has the variable's type. The owner computes the sum, so from a child workflow this
        takes one round trip, however many threads are writing. The whole new value is sent back, so
        use ``append`` to build a list.
        """
        thread, cell = await self._find()
        payload = self._type.dump(thread.tree, delta)
        if cell is None:
            answer = await self._ask_owner(thread, AncestorRequest.ADD, payload)
            return self._type.load(thread.tree, answer.value)
        writing.store(thread, self.name, self._type.sum(thread.tree, cell.payload, payload))
        return self._type.load(thread.tree, cell.payload)

    async def append(self: Variable[list[Item]], item: Item) -> None:
        """Add ``item`` to the end of a list.

        Nothing is sent back, so from a child workflow this costs only the size of the item.
        """
        lists.check_is_list(self.name, self._type.hint)
        thread, cell = await self._find()
        try:
            payload = self._type.dump(thread.tree, [item])
        except TypeError:
            raise TypeError(
                f"variable {self.name!r} is a {self._type.kind}, and this {type(item).__name__} is "
                "no item of that which the payload converter can carry"
            ) from None
        if cell is not None:
            writing.append(thread, self.name, payload)
        else:
            await self._ask_owner(thread, AncestorRequest.APPEND, payload)

    async def update(self, change: Callable[[T], T]) -> T:
        """Replace the value with ``change(value)`` atomically, and return the new value.

        ``change`` is a plain function. It may be called more than once, so it must have no side
        effects. If it raises, the value stays as it was, and the caller gets that exception.

        From a child workflow this takes two round trips. Callers that conflict take turns to try
        again.
        """
        thread, cell = await self._find()
        tree = thread.tree
        if cell is not None:
            changed = change(self._type.load(tree, cell.payload))
            writing.store(thread, self.name, self._type.dump(tree, changed))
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
        """Wait until ``holds(value)`` is true, and return that value.

        A value that is overwritten before the caller looks again can be missed, so wait for a
        condition that stays true, such as ``n >= 10``. The variable may also change again before
        the caller's next operation; use ``update`` to check and write in one step.

        A wait from a child workflow uses none of the owner's Temporal updates. While it waits on a
        list that grows, it is sent only the new items.
        """
        version, payload = None, NO_VALUE
        while True:
            thread, cell = await self._find()
            if cell is None:
                operation = AncestorRequest.GET if version is None else AncestorRequest.WATCH
                reply, sent = await self._ask_owner(thread, operation, version=version or "")
                if reply.only_new_items:
                    sent = lists.join(thread.tree, self._type.hint, [payload, sent])
                version, payload = reply.version, sent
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
        if cell is None and not thread.tree.run_method_began and _early_handlers_wait():
            # This is a handler of the first workflow task, and the run method may declare it yet.
            await thread.tree.wait_for_run_method()
            await thread.run.part(Workload).wait_for_rest_to_end()
            cell = thread.find_cell(self.name)
        if cell is None and thread.tree.start is None:
            raise self._undeclared(thread)
        if cell is not None and cell.awaits_declaration:
            with carrying.waiting_for_a_fix_on_error():
                payload = self._carried_value(thread, cell.payload)
                if payload != cell.payload:
                    writing.store(thread, self.name, payload)
        return thread, cell

    def _carried_value(self, thread: AnyThread, payload: Payload) -> Payload:
        return carrying.as_declared(thread.tree, self._type, payload, self._migrate)

    async def _ask_owner(
        self,
        thread: AnyThread,
        operation: AncestorRequest.Operation,
        operand: Payload = NO_VALUE,
        version: str = "",
    ) -> Answer:
        """Have the variable's owner, which is in a workflow further up, carry out an operation."""
        watches = operation == AncestorRequest.WATCH
        request = AncestorRequest(
            operation=operation, variable=self.name, version=version, takes_new_items=watches
        )
        with waiting_for(thread.run, self._wait_reason):
            answer = await thread.run.part(AncestorClient).call(
                request, operand, changes_state=operation in _WRITES, waits_long=watches
            )
        if answer.reply.outcome == AncestorReply.UNDECLARED:
            if answer.reply.message:
                raise VariableScopeError(answer.reply.message, variable=self.name)
            raise self._undeclared(thread)
        if answer.reply.outcome == AncestorReply.RAISED:
            text = workflow.payload_converter().from_payload(answer.value, str)
            raise error_named(answer.reply.message, text)
        if answer.reply.unchecked:
            with carrying.waiting_for_a_fix_on_error():
                return answer._replace(value=self._carried_value(thread, answer.value))
        return answer

    def _wait_reason(self) -> WaitReason:
        return WaitReason("variable", f"variable {clip(self.name)!r}")

    def _undeclared(self, thread: AnyThread) -> VariableScopeError:
        advice = (
            "a thread sees its own variables and its ancestors', not its children's or siblings'"
        )
        if thread.run.info.parent is not None and thread.tree.start is None:
            advice += ". A plain child workflow has no ancestors: spawn a @thread function instead"
        elif thread.is_handler:
            advice += ". A handler may run early, so declare the variable in __init__"
        return VariableScopeError(
            f"neither {thread.info} nor any of its ancestors has declared variable {self.name!r}: "
            + advice,
            variable=self.name,
        )


def _early_handlers_wait() -> bool:
    # Some stored histories have taken this path under the second gate.
    return ReplayGate.EARLY_HANDLERS.is_open() or ReplayGate.THREADS.is_open()
