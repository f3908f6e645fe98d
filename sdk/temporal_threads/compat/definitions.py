"""What temporalio's decorators and converters keep, and how it calls signal handlers."""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

from temporalio.common import RawValue
from temporalio.converter import DefaultPayloadConverter, PayloadConverter

# Where temporalio's decorators keep their definitions.
WORKFLOW_MARK = "__temporal_workflow_definition"
ACTIVITY_MARK = "__temporal_activity_definition"


def raw_signal_handler(handle: Callable[[Sequence[Any]], None], arity: int) -> Callable[..., None]:
    """A signal handler that no number of arguments can wedge.

    ``handle`` gets ``RawValue``s when there are ``arity`` of them. With any other number
    temporalio drops the type hints, so it gets decoded values.
    """

    def handler(*args: Any) -> None:
        handle(args)

    names = [f"arg{n}" for n in range(arity)]
    handler.__annotations__ = dict.fromkeys(names, RawValue)
    handler.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]
    )
    return handler


def workflow_type(cls: type) -> str | None:
    """The name that a workflow class is registered under; None for a dynamic workflow."""
    definition = getattr(cls, WORKFLOW_MARK, None)
    return definition.name if definition else cls.__name__


def failure_exception_types(cls: type) -> Sequence[type]:
    """What a workflow class was given as ``failure_exception_types``."""
    types: Sequence[type] = getattr(cls, WORKFLOW_MARK).failure_exception_types
    return types


def activity_definition(fn: object) -> tuple[str | None, Any]:
    """An activity's name and return type. No name for a dynamic one, or for anything else."""
    definition = getattr(fn, ACTIVITY_MARK, None)
    return (definition.name, definition.ret_type) if definition else (None, None)


def is_default_converter(converter: PayloadConverter) -> bool:
    """Whether a workflow's or activity's converter, which comes wrapped, is temporalio's own."""
    return type(getattr(converter, "_inner_payload_converter", None)) is DefaultPayloadConverter
