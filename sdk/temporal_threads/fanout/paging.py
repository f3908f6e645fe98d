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
    """One page of items, as a loader returns it. Its type is ``Page[item type, cursor type]``.

    The items and the cursor together may take 1 MB.
    """

    items: Sequence[Item_co]
    """The page's items. An empty page does not end the input."""
    next_cursor: Cursor_co | None = None
    """The cursor for the loader's next call, or None if this is the last page."""


@dataclass(frozen=True)
class Paged(Generic[Item_co]):
    """An input that a loader reads. Make one with ``paged``, and pass it as the items."""

    loader: Callable[..., Any] | str
    """The activity that reads a page, or its name."""
    args: tuple[Any, ...]
    """The loader's arguments after the cursor and the limit."""
    page_size: int
    """The limit that the loader gets."""
    total: int | None
    """The number of items to show in the progress, if it is known."""
    task_queue: str | None
    """Where the loader runs, or None for the items' task queue."""
    start_to_close_timeout: Duration
    """The longest that one attempt at one page may take."""
    retry_policy: RetryPolicy | None
    """The loader's retry policy, or None for three attempts."""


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

    Pass the result to a fan-out in place of a list. The items never pass through the caller's
    history. The loader returns a ``Page``, and heartbeats by itself. Its first cursor is None, and
    each later one is the ``next_cursor`` of the page before, until that is None.

    Pages are read one at a time, and a batch never spans two pages. The next page is read while
    fewer than about 2,000 items are waiting, and fewer than 20,000 are waiting or running. For
    ``parallel_stream``, it is read only while fewer than 2,000 are waiting or running.

    If the loader returns the same items with the same ``next_cursor`` a second time, the fan-out
    raises ``ThreadsError`` before that page runs again. A cursor alone may repeat, as with a scroll
    API or with polling. The fan-out remembers its first page, its latest 1,100 pages and an even
    sample of the rest, so it finds a longer cycle at the next page that it remembers.

    Args:
        loader: An ordinary activity, or its name.
        *args: Passed to the loader after the cursor and the limit. They may take 36 KB.
        page_size: The ``limit`` that the loader gets.
        total: The number of items, if you know it. It is only shown in the progress.
        task_queue: Where the loader runs. Default: the items' task queue.
        start_to_close_timeout: The longest that one attempt at one page may take, in seconds or as
            a ``timedelta``.
        retry_policy: Applies to each page. Default: three attempts. If the last attempt fails, the
            fan-out raises ``ActivityError``.
    """
    check_count("page_size", page_size)
    if total is not None:
        check_count("total", total, least=0)
    return Paged(loader, args, page_size, total, task_queue, start_to_close_timeout, retry_policy)
