"""The ``@per_item`` decorator, which gives a function of one item an activity for batches."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

from temporalio import activity
from temporalio.common import RawValue

from temporal_threads.fanout.activity.batch import BatchRunner, PerItemDefinition

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class PerItemFunction(Protocol[P, T_co]):
    """A function marked with ``@per_item``. Calling it directly runs it on one item."""

    __name__: str
    activity: Callable[..., Any]
    """The activity to register on workers."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...


def definition_of(fn: object) -> PerItemDefinition | None:
    """Give the definition of ``fn``, or None if it is not a ``@per_item`` function."""
    return getattr(fn, "__per_item_definition__", None)


def is_batch_activity(fn: object) -> bool:
    """Whether ``fn`` is the ``.activity`` of a ``@per_item`` function."""
    return bool(getattr(fn, "__per_item_activity__", False))


@overload
def per_item(fn: Callable[P, T], /) -> PerItemFunction[P, T]: ...


@overload
def per_item(*, name: str | None = None) -> Callable[[Callable[P, T]], PerItemFunction[P, T]]: ...


def per_item(fn: Callable[..., Any] | None = None, /, *, name: str | None = None) -> Any:
    """Let ``parallel_map`` and ``for_each`` run ``fn(item, *args)`` on many items in one activity.

    ``fn`` stays an ordinary function. Register ``fn.activity`` on the worker; its activity type is
    ``name``, by default the function's name. A sync function runs on the worker's
    ``activity_executor``.
    """

    def mark(fn: Any) -> Any:
        _check_signature(fn)
        definition = PerItemDefinition(name or fn.__name__, fn)

        async def run_async(batch: RawValue) -> RawValue:
            return await BatchRunner(definition, batch).run_async()

        def run_sync(batch: RawValue) -> RawValue:
            return BatchRunner(definition, batch).run_sync()

        run = cast(Any, run_async if inspect.iscoroutinefunction(fn) else run_sync)
        # A process pool pickles the activity by its name, so the name must lead back to it.
        run.__module__, run.__qualname__ = fn.__module__, f"{fn.__qualname__}.activity"
        run.__per_item_activity__ = True
        fn.activity = activity.defn(name=definition.name)(run)
        fn.__per_item_definition__ = definition
        return fn

    return mark if fn is None else mark(fn)


def _check_signature(fn: object) -> None:
    """Raise ``TypeError`` unless a batch can call ``fn`` with an item and fixed arguments."""
    if (
        not inspect.isfunction(fn)
        or inspect.isgeneratorfunction(fn)
        or inspect.isasyncgenfunction(fn)
    ):
        raise TypeError(f"@per_item needs a plain or async function, not {fn!r}")
    parameters = list(inspect.signature(fn).parameters.values())
    if not parameters or parameters[0].name == "self":
        raise TypeError(f"@per_item needs a function whose first parameter is the item: {fn!r}")
    for parameter in parameters:
        positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        if not positional and parameter.default is parameter.empty:
            raise TypeError(
                f"@per_item {fn.__name__}() cannot take {parameter}: it gets the item and a fixed "
                "list of positional arguments"
            )
