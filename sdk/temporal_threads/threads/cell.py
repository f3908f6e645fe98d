"""One declared variable, in the run of the thread that owns it."""

from __future__ import annotations

from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    Literal,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
)

from temporalio.api.common.v1 import Payload
from temporalio.exceptions import FailureError

from temporal_threads.runtime.waiting import WaitQueue

if TYPE_CHECKING:
    from temporal_threads.threads.tree import ThreadNode, Tree

T = TypeVar("T")


def admits_none(hint: Any) -> bool:
    """A converter lets None through whatever the hint, so that has to be checked apart."""
    if get_origin(hint) in (Union, UnionType, Annotated, Literal):
        return any(map(admits_none, get_args(hint)))
    return hint in (None, NoneType, Any, object)


class ValueType(Generic[T]):
    """A variable's values as payloads, which is how they are kept, copied and sent.

    A converter's error quotes the value, and a failed task's error goes in clear to the log and
    the history. So only its type is passed on.
    """

    def __init__(self, name: str, hint: Any) -> None:
        self.name = name
        self._hint = hint
        self._kind = getattr(hint, "__name__", hint)
        self._optional = admits_none(hint)

    def load(self, tree: Tree, payload: Payload) -> T:
        converter = tree.run.converter(tree.root_workflow_id)
        try:
            return cast(T, converter.from_payload(payload, self._hint))
        except FailureError:
            raise
        except Exception as error:
            raise TypeError(
                f"variable {self.name!r} has a value that is no {self._kind}: give it the type "
                f"that its owner declared{_raised(error)}"
            ) from None

    def dump(self, tree: Tree, value: T) -> Payload:
        """Raises ``TypeError`` for a value that would not come back as it is."""
        converter = tree.run.converter(tree.root_workflow_id)
        try:
            payload = converter.to_payload(value)
            back = converter.from_payload(payload, self._hint)
            # NaN equals nothing, and nor does an object without __eq__.
            same = (
                back == value
                or repr(back) == repr(value)
                or back != converter.from_payload(payload, self._hint)
            )
            if same and (value is not None or self._optional):
                return payload
            cause = ""
        except Exception as error:
            cause = _raised(error)
        raise TypeError(
            f"variable {self.name!r} holds {self._kind} values that the payload converter can "
            f"carry, and this {type(value).__name__} is not one{cause}"
        )

    def sum(self, tree: Tree, payload: Payload, delta: Payload) -> Payload:
        return self.dump(tree, cast(Any, self.load(tree, payload)) + self.load(tree, delta))


def _raised(error: Exception) -> str:
    return f" (the converter raised {type(error).__name__})"


class Cell:
    def __init__(
        self, owner: ThreadNode[Any], type: ValueType[Any] | None, payload: Payload
    ) -> None:
        self._owner = owner
        self.type = type
        """None for a variable brought from a failed child workflow."""
        self.payload = payload
        self.changed = WaitQueue()
        self._writes = 0

    @property
    def version(self) -> str:
        """Differs after every write, and from that of any variable which this one hides."""
        return f"{self._owner.path}@{self._writes}"

    def store(self, payload: Payload) -> None:
        self.payload = payload
        self._writes += 1
        self.changed.wake_all()


def find_cell(thread: ThreadNode[Any], name: str) -> Cell | None:
    """The nearest declaration in this run."""
    if thread.known_path is None:
        thread = thread.tree.top
    for owner in thread.lineage():
        if name in owner.variables:
            return owner.variables[name]
    return None
