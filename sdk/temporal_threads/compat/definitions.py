"""What temporalio's decorators keep, and how it calls signal handlers."""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue

from temporal_threads.compat.event_loop import workflow_loop

# temporalio's decorators keep their definitions in these attributes.
WORKFLOW_MARK = "__temporal_workflow_definition"
ACTIVITY_MARK = "__temporal_activity_definition"
_RAW_HANDLER_MARK = "__temporal_threads_raw_handler"


def raw_signal_handler(handle: Callable[[Sequence[Any]], None], arity: int) -> Callable[..., None]:
    """Make a signal handler that accepts any number of arguments without failing the task.

    ``handle`` gets ``RawValue``s when there are ``arity`` of them. With any other number
    temporalio drops the type hints, so it gets decoded values.
    """

    def handler(*args: Any) -> None:
        handle(args)

    vars(handler)[_RAW_HANDLER_MARK] = True
    names = [f"arg{n}" for n in range(arity)]
    handler.__annotations__ = dict.fromkeys(names, RawValue)
    handler.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]
    )
    return handler


def has_raw_signal_handler(signal: str) -> bool:
    """Whether the handler of ``signal`` is the library's own, made by ``raw_signal_handler``."""
    return hasattr(workflow.get_signal_handler(signal), _RAW_HANDLER_MARK)


def takes_updates() -> bool:
    """Whether the current workflow has any update handler."""
    loop: Any = workflow_loop()
    return bool(loop._updates)


def workflow_type(cls: type) -> str | None:
    """Give the name that a workflow class is registered under, or None if it is dynamic."""
    definition = getattr(cls, WORKFLOW_MARK, None)
    return definition.name if definition else cls.__name__


def failure_exception_types(cls: type) -> Sequence[type]:
    """Give what a workflow class was given as ``failure_exception_types``."""
    types: Sequence[type] = getattr(cls, WORKFLOW_MARK).failure_exception_types
    return types


def activity_parameter_types(fn: object) -> Sequence[type]:
    """Give the types by which temporalio reads an activity's arguments, or none if it has none."""
    return getattr(fn, ACTIVITY_MARK).arg_types or ()


def activity_definition(fn: object) -> tuple[str | None, Any]:
    """Give an activity's name and return type. A dynamic one, or anything else, has no name."""
    definition = getattr(fn, ACTIVITY_MARK, None)
    return (definition.name, definition.ret_type) if definition else (None, None)
