"""The ``@per_item`` and ``@per_batch`` decorators, which give a function its activity."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal, ParamSpec, Protocol, TypeAlias, TypeVar, cast, overload

from temporalio import activity
from temporalio.common import RawValue

from temporal_threads.fanout.activity.definition import WorkDefinition
from temporal_threads.fanout.activity.item_runner import ItemRunner
from temporal_threads.fanout.activity.list_runner import ListRunner
from temporal_threads.proto.fanout_pb2 import BatchRequest
from temporal_threads.runtime import wire

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R", bound=Sequence[object] | Awaitable[Sequence[object] | None] | None)

Combine: TypeAlias = Callable[[Any, Any], Any]


class PerItemFunction(Protocol[P, T_co]):
    """A function marked with ``@per_item``. Calling it directly runs it on one item."""

    __name__: str
    __per_batch__: Literal[False]
    activity: Callable[..., Any]
    """The activity to register on workers."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...


class PerBatchFunction(Protocol[P, T_co]):
    """A function marked with ``@per_batch``. Calling it directly runs it on one list of items."""

    __name__: str
    __per_batch__: Literal[True]
    activity: Callable[..., Any]
    """The activity to register on workers."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...


def definition_of(fn: object) -> WorkDefinition | None:
    """Give the definition of ``fn``, or None unless it is a ``@per_item`` or ``@per_batch`` one."""
    return getattr(fn, "__per_item_definition__", None)


def is_batch_activity(fn: object) -> bool:
    """Whether ``fn`` is the ``.activity`` of a ``@per_item`` or ``@per_batch`` function."""
    return bool(getattr(fn, "__per_item_activity__", False))


@overload
def per_item(fn: Callable[P, T], /) -> PerItemFunction[P, T]: ...


@overload
def per_item(
    *, name: str | None = None, combine: Combine | None = None
) -> Callable[[Callable[P, T]], PerItemFunction[P, T]]: ...


def per_item(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    combine: Combine | None = None,
) -> Any:
    """Let a fan-out run ``fn(item, *args)`` on many items in one activity.

    ``fn`` stays an ordinary function. Register ``fn.activity`` on the worker; its activity type is
    ``name``, by default the function's name. A sync function runs on the worker's
    ``activity_executor``.

    ``combine(a, b)`` makes one result of two, for ``map_reduce``. It must be associative and
    commutative, and it may change and return its first argument.
    """
    mark = _marker(name, combine, per_batch=False)
    return mark if fn is None else mark(fn)


@overload
def per_batch(fn: Callable[P, R], /) -> PerBatchFunction[P, R]: ...


@overload
def per_batch(
    *, name: str | None = None, combine: Combine | None = None
) -> Callable[[Callable[P, R]], PerBatchFunction[P, R]]: ...


def per_batch(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    combine: Combine | None = None,
) -> Any:
    """Let a fan-out call ``fn(items, *args)`` with a list of items, such as for one bulk insert.

    ``fn`` returns None, or a list with a result or an exception for each item, in their order. If
    it raises, it is called again with fewer items until the culprits stand alone, so a call that
    raises should have no effect, or be safe to repeat. Timeouts apply to one call.

    Register ``fn.activity`` on the worker. ``name`` and ``combine`` are as in ``per_item``.
    """
    mark = _marker(name, combine, per_batch=True)
    return mark if fn is None else mark(fn)


def _marker(name: str | None, combine: Combine | None, *, per_batch: bool) -> Callable[[Any], Any]:
    """Give the decorator that adds ``.activity`` and a definition to a function."""
    if combine is not None and (not callable(combine) or inspect.iscoroutinefunction(combine)):
        raise TypeError(f"combine must be a plain function of two results, not {combine!r}")

    def mark(fn: Any) -> Any:
        _check_signature(fn, per_batch)
        definition = WorkDefinition(name or fn.__name__, fn, per_batch, combine)
        runner = ListRunner if per_batch else ItemRunner

        async def run_async(batch: RawValue) -> RawValue:
            return await runner(definition, wire.decode(batch, BatchRequest)).run_async()

        def run_sync(batch: RawValue) -> RawValue:
            return runner(definition, wire.decode(batch, BatchRequest)).run_sync()

        run = cast(Any, run_async if inspect.iscoroutinefunction(fn) else run_sync)
        # A process pool pickles the activity by its name, so the name must lead back to it.
        run.__module__, run.__qualname__ = fn.__module__, f"{fn.__qualname__}.activity"
        run.__per_item_activity__ = True
        fn.activity = activity.defn(name=definition.name)(run)
        fn.__per_item_definition__ = definition
        fn.__per_batch__ = per_batch
        return fn

    return mark


def _check_signature(fn: object, per_batch: bool) -> None:
    """Raise ``TypeError`` unless a batch can call ``fn`` with its input and fixed arguments."""
    mark, first = ("@per_batch", "the list of items") if per_batch else ("@per_item", "the item")
    if (
        not inspect.isfunction(fn)
        or inspect.isgeneratorfunction(fn)
        or inspect.isasyncgenfunction(fn)
    ):
        raise TypeError(f"{mark} needs a plain or async function, not {fn!r}")
    parameters = list(inspect.signature(fn).parameters.values())
    if parameters and parameters[0].name == "self":
        raise TypeError(
            f"{mark} needs a function whose first parameter is {first}, and not a method: keep "
            f"what {fn.__name__}() shares, such as a connection pool, in a module's variable"
        )
    if not parameters:
        raise TypeError(f"{mark} needs a function whose first parameter is {first}: {fn!r}")
    for parameter in parameters:
        positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if not positional and parameter.default is parameter.empty:
            raise TypeError(
                f"{mark} {fn.__name__}() cannot take {parameter}: it gets {first} and a fixed "
                "list of positional arguments"
            )
