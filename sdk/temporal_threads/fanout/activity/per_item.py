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
    """Mark ``fn(item, *args)`` as activity code that a fan-out may run on many items in one
    activity.

    Use it as ``@per_item`` or ``@per_item(...)``. The function stays an ordinary function. Give it
    to the fan-out, and register its ``.activity`` on the worker. A sync function runs on the
    worker's ``activity_executor``, in threads or in processes.

    mypy and pyright check a fan-out's items, extra arguments, loader and ``on_failed`` against the
    function, and infer the results. They cannot check ``combine``, or an activity that is given by
    name or through its class.

    **Batches.** A batch runs its items one after another:

    - Four single items run first, to measure the speed. A batch then holds about half a second of
      work, and at most 1,000 items and 145 KB. Batches stay at one item until an item has
      succeeded.
    - Time that an item spends waiting for a lock or a connection counts as work, and so makes the
      batches smaller.
    - A batch starts no item after its first second, and gives the rest back. With ``batch_size``,
      it starts items for as long as one item's timeout.
    - A batch logs the tracebacks of its first three failures, and one line that counts them all.

    **Attempts.** The retry policy applies to each item:

    - Anything that an item raises ends an attempt, even ``SystemExit`` or ``CancelledError``. The
      item is retried in a batch with others that failed, up to a tenth later than its own delay. An
      item that has heartbeat details is retried alone.
    - An async item that passes its timeout is cancelled. A sync item in a batch cannot be
      interrupted, so its attempt fails when it returns late.
    - A batch that times out, or whose worker dies, is split in ten, and so on, until the item at
      fault runs alone. Its items run again, and lose no attempt.
    - If a worker dies while items run singly, they are retried with half as many activities at
      once, and with a quarter of that after each further death. A death costs an item an attempt
      only if no other item was running.
    - A death shows as missed heartbeats or a broken process pool. If the item's timeout is no
      longer than ``heartbeat_timeout``, the timeout passes first, and counts as a death only on a
      worker that has started since.

    **What an item sees.** The function behaves as if each item were an activity of its own:

    - In ``activity.info()``, ``activity_id`` is the item's alone, and ``workflow_run_id`` is that
      of the fan-out's first run. Neither changes through retries, splits or continue-as-new, so
      together they make an idempotency key. ``activity.logger`` shows them.
    - The timeouts, ``retry_policy`` and ``started_time`` are the item's own. ``attempt`` counts
      every time that the item may have begun, so after a split or a death it can pass
      ``maximum_attempts``.
    - Heartbeat details reach the item's next attempt. In a batch they may take 145 KB, and a batch
      that dies keeps only its latest.
    - Each item gets fresh copies of the arguments and of the context variables. No two async items
      that wait share a task.
    - ``activity.raise_complete_async()`` fails the item without a retry, and the server does not
      accept the item's ``task_token``. Use an ordinary activity for that.

    The server and the worker's interceptors see batches, and not items. So do their metrics, and an
    operator who pauses or resets an activity.

    Args:
        fn: A sync or async function, not a method, whose first parameter is the item.
        name: The activity type. Default: the function's name.
        combine: A sync function that makes one result out of two, for ``map_reduce``. It must be
            associative and commutative. It gets copies, so it may change them, as ``operator.iadd``
            does, but it must return the combined value. Adding ``Counter`` objects drops counts
            below one, and so is associative only for positive counts.

    Raises:
        TypeError: ``fn`` cannot be called with an item and a fixed list of positional arguments, or
            ``combine`` is not a sync function.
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
    """Mark ``fn(items, *args)`` as activity code that takes a list of items, as for a bulk insert.

    Use it as ``@per_batch`` or ``@per_batch(...)``. The function stays an ordinary function. Give
    it to the fan-out, and register its ``.activity`` on the worker. A sync function runs on the
    worker's ``activity_executor``.

    A list has up to 1,000 items and 145 KB, or with ``batch_size`` up to that many items and 1 MB.
    If the results go to the caller, the first four lists have one item each, to measure the
    results. Each call gets fresh copies of its items and arguments. An item that the converter
    refuses fails by itself, and is left out of the list.

    The function returns None, or a list with a result or an exception for each item, in order.
    Timeouts apply to one call, and the retry policy to each item:

    - An exception in the list is a failed attempt at that item alone.
    - If the function raises or times out, it is called with each half of the list, and so on. An
      item loses an attempt only in a call that has no other item. So a call that raises should have
      no effect.
    - If no call has returned, and the first eight items have each failed alone, the fan-out assumes
      an outage. The other items then spend an attempt together, and wait for their back-off. Only
      an item's last attempt is always split down to that item.
    - A list of another length, or any other value, ends the fan-out with ``FanOutError``.
    - Results that do not fit in a payload end the fan-out with a ``LimitError``, which says what
      ``batch_size`` to pass.

    ``activity.info().activity_id`` is the same only for the same items, so it is an idempotency key
    for a call, and not for an item. Heartbeat details reach the next attempt only from a call with
    one item. A worker's ``max_activities_per_second`` counts calls.

    Args:
        fn: A sync or async function, not a method, whose first parameter is the list of items.
        name: The activity type. Default: the function's name.
        combine: A sync, associative and commutative function that makes one result out of two, for
            ``map_reduce``. ``fn`` still returns a result for each item.

    Raises:
        TypeError: ``fn`` cannot be called with a list and a fixed list of positional arguments, or
            ``combine`` is not a sync function.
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
