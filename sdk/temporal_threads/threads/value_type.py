"""Converting the values of a variable or a channel to payloads and back."""

from __future__ import annotations

import re
from typing import Any, Generic, TypeVar, cast, get_args

from temporalio.api.common.v1 import Payload
from temporalio.exceptions import FailureError

from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.hints import admits_none
from temporal_threads.runtime.workload import Workload, conversion_cost
from temporal_threads.threads.tree import LocalTree

T = TypeVar("T")

# pydantic writes this for a SecretStr, and shows it for any, so the copy looks like the original.
_MASK = b'"**********"'


class ValueType(Generic[T]):
    """The declared type of values that are kept, copied and sent as payloads.

    Every workflow of the tree converts them in the entrypoint's serialization context. ``holder``
    is what errors call the variable or the channel.

    A converter's error may quote the value, and the error of a failed workflow task reaches the
    log and the history without passing the codec. So only the type of such an error is passed on.
    """

    def __init__(self, holder: str, hint: Any) -> None:
        self.holder = holder
        self.hint = hint
        self.kind = _name_of(hint)
        self._optional = admits_none(hint)

    def load(self, tree: LocalTree, payload: Payload) -> T:
        converter = tree.run.converter(tree.root_workflow_id)
        tree.run.part(Workload).add(conversion_cost(payload))
        try:
            return cast(T, converter.from_payload(payload, self.hint))
        except FailureError:
            raise
        except Exception as error:
            raise TypeError(
                f"{self.holder} has a value that is no {self.kind}: give it the type "
                f"that its owner declared{_raised(error)}"
            ) from None

    def dump(self, tree: LocalTree, value: T) -> Payload:
        """Convert ``value``, or raise ``TypeError`` if it would not come back as it is."""
        converter = tree.run.converter(tree.root_workflow_id)
        try:
            payload = converter.to_payload(value)
            back = converter.from_payload(payload, self.hint)
            # The last two tests are for values that equal no copy, such as NaN or a plain object.
            same = (
                back == value
                or repr(back) == repr(value)
                or back != converter.from_payload(payload, self.hint)
            )
            if _MASK in payload.data and back != value and ReplayGate.THREADS.is_open():
                cause = " (the converter masks a secret in it)"
            elif same and (value is not None or self._optional):
                tree.run.part(Workload).add(2 * conversion_cost(payload))
                return payload
            else:
                cause = ": annotate it with their type" if self.hint is Any else ""
        except Exception as error:
            cause = _raised(error)
        raise TypeError(
            f"{self.holder} holds {self.kind} values that the payload converter can "
            f"carry, and this {type(value).__name__} is not one{cause}"
        )

    def sum(self, tree: LocalTree, payload: Payload, delta: Payload) -> Payload:
        return self.dump(tree, cast(Any, self.load(tree, payload)) + self.load(tree, delta))


def _name_of(hint: Any) -> str:
    """Give a type as its annotation would have it, without the names of modules."""
    if get_args(hint):
        return re.sub(r"\w+\.", "", str(hint))
    return str(getattr(hint, "__name__", hint))


def _raised(error: Exception) -> str:
    return f" (the converter raised {type(error).__name__})"
