"""Input that is read a page at a time, and so never passes through the caller."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar, TypeVarTuple, Unpack, overload

from temporalio.common import RetryPolicy

from temporal_threads.fanout.options import Method, check_count
from temporal_threads.runtime.durations import Duration

Item = TypeVar("Item")
Args = TypeVarTuple("Args")
Item_co = TypeVar("Item_co", covariant=True)
Cursor_co = TypeVar("Cursor_co", covariant=True)


@dataclass(frozen=True)
class Page(Generic[Item_co, Cursor_co]):
    """One page of items, which a loader returns.

    The loader is called again with ``next_cursor``. Only a ``next_cursor`` of ``None`` ends the
    input: an empty page does not.
    """

    items: Sequence[Item_co]
    next_cursor: Cursor_co | None = None


@dataclass(frozen=True)
class Paged(Generic[Item_co]):
    """An input that a loader activity reads. Make one with ``paged``, and pass it as the items."""

    loader: Callable[..., Any] | str
    args: tuple[Any, ...]
    page_size: int
    total: int | None
    task_queue: str | None
    start_to_close_timeout: Duration
    retry_policy: RetryPolicy | None


_Loaded: TypeAlias = Awaitable[Page[Item, Any]] | Page[Item, Any]


class _LoaderOptions(TypedDict, total=False):
    page_size: int
    total: int | None
    task_queue: str | None
    start_to_close_timeout: Duration
    retry_policy: RetryPolicy | None


@overload
def paged(
    loader: Callable[[Any, int, *Args], _Loaded[Item]],
    *args: *Args,
    **options: Unpack[_LoaderOptions],
) -> Paged[Item]: ...


@overload
def paged(
    loader: Method[_Loaded[Item]], *args: object, **options: Unpack[_LoaderOptions]
) -> Paged[Item]: ...


@overload
def paged(loader: str, *args: object, **options: Unpack[_LoaderOptions]) -> Paged[Any]: ...


def paged(  # type: ignore[misc]
    loader: Callable[..., Any] | str,
    *args: Any,
    page_size: int = 1000,
    total: int | None = None,
    task_queue: str | None = None,
    start_to_close_timeout: Duration = 300,
    retry_policy: RetryPolicy | None = None,
) -> Paged[Any]:
    """Describe an input that the activity ``loader(cursor, limit, *args)`` reads page by page.

    The first cursor is ``None``, and ``limit`` is ``page_size``. ``total`` is only shown in the
    progress. The other options apply to the loader, which by default runs on the same task queue
    as the items and has three attempts.
    """
    check_count("page_size", page_size)
    if total is not None:
        check_count("total", total, least=0)
    return Paged(loader, args, page_size, total, task_queue, start_to_close_timeout, retry_policy)
