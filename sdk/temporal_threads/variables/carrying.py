"""Variables that cross continue-as-new: handing them on, and checking what has arrived."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_origin, is_typeddict

from temporalio import workflow
from temporalio.api.common.v1 import Payload

from temporal_threads import compat
from temporal_threads.errors import LimitError
from temporal_threads.proto.carried_pb2 import CarriedVariables
from temporal_threads.runtime import shares
from temporal_threads.runtime.carry_over import CarryOver, Section
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import AnyThread, LocalTree
from temporal_threads.threads.value_type import ValueType

# A retry starts again from its run's arguments, and these are state of the same kind.
_VARIABLES = Section("variables", CarriedVariables, reaches_retries=True)


def take_over_variables(run: Run) -> None:
    """Give the top thread the previous run's variables, and hand its own on to the next run."""
    top, carry_over = run.part(LocalTree).top, run.part(CarryOver)

    def carried() -> CarriedVariables | None:
        section = CarriedVariables()
        for name, cell in top.cells.items():
            if cell.carried:
                payload = cell.payload.SerializeToString()
                section.variables.add(name=name, payload=payload, secret=cell.secret)
        return section if section.variables else None

    carry_over.provide(_VARIABLES, carried)
    for entry in (carry_over.inherited(_VARIABLES) or CarriedVariables()).variables:
        cell = top.declare(entry.name, Payload.FromString(entry.payload))
        cell.carried = cell.awaits_declaration = True
        cell.secret = entry.secret


def check_may_carry(thread: AnyThread, name: str) -> None:
    if not thread.can_continue_as_new:
        raise RuntimeError(
            f"variable {name!r} has carry=True, but {thread.info} cannot continue as new: declare "
            "it in the run method, in __init__ or in a spawned @thread function"
        )


def check_room_to_carry(owner: AnyThread, name: str, size: int) -> None:
    """Raise ``LimitError`` unless ``owner`` could carry its variables, with this one so large.

    Refusing the write keeps the old value, where refusing continue-as-new would strand the run.
    """
    most = int(owner.run.settings.limits.payload_bytes * shares.CARRIED_VARIABLES)
    total = size + sum(c.size for other, c in owner.cells.items() if c.carried and other != name)
    if total > most:
        raise LimitError(
            f"with this value of {name!r}, the carried variables of {owner.info} would take "
            f"{total:,} bytes, and {most:,} can be carried: keep the data in a store, and its key "
            "in the variable",
            limit="payload_bytes",
        )


@contextmanager
def waiting_for_a_fix_on_error() -> Iterator[None]:
    """Have an error in taking over a carried value fail the workflow task, and not the workflow."""
    try:
        yield
    except Exception as error:
        if not workflow.unsafe.is_read_only():
            bug = RuntimeError(str(error))
            compat.fail_workflow_task(bug)
            raise bug from error
        raise


def as_declared(
    tree: LocalTree,
    value_type: ValueType[Any],
    carried: Payload,
    migrate: Callable[[Any], object] | None,
) -> Payload:
    """Give a value that another version of the code may have written, in today's type."""
    if _fits(tree, value_type, carried):
        return carried
    if migrate is None:
        raise TypeError(
            f"the carried value of {value_type.holder} is no {value_type.kind}, or would lose data "
            "as one. It is kept: give the variable its former type, or a migrate= function"
        )
    old = untyped(tree, value_type.holder, carried)
    try:
        return value_type.dump(tree, migrate(old))
    except Exception as error:
        raise TypeError(
            f"migrate= of {value_type.holder} has to make a {value_type.kind} of a plain "
            f"{type(old).__name__}, and failed: {error}"
        ) from error


def _fits(tree: LocalTree, value_type: ValueType[Any], carried: Payload) -> bool:
    """A converter rounds 1.5 to an int, drops unknown fields, and gives bytes for any type."""
    try:
        value = value_type.load(tree, carried)
        again = value_type.dump(tree, value)
    except TypeError:
        return False
    hint = get_origin(value_type.hint) or value_type.hint
    ignores_hints = carried.metadata.get("encoding") != b"json/plain" and value is not None
    if ignores_hints and _is_plain_class(hint) and not isinstance(value, hint):
        return False
    return again == carried or _has_all_of(
        untyped(tree, value_type.holder, again), untyped(tree, value_type.holder, carried)
    )


def _is_plain_class(hint: Any) -> bool:
    is_class = isinstance(hint, type) and hint.__module__ not in ("typing", "types")
    return is_class and not is_typeddict(hint)


def untyped(tree: LocalTree, holder: str, payload: Payload) -> object:
    """Give a value as plain data, such as a ``dict`` for a dataclass."""
    return ValueType[object](holder, None).load(tree, payload)


def _has_all_of(new: object, old: object) -> bool:
    """Whether ``new`` is ``old``, but for added fields and the order of a set."""
    if isinstance(new, dict) and isinstance(old, dict):
        return all(key in new and _has_all_of(new[key], old[key]) for key in old)
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return all(map(_has_all_of, new, old)) or sorted(map(repr, new)) == sorted(map(repr, old))
    return new == old or repr(new) == repr(old)
