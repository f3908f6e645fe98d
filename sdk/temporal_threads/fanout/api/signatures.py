"""The types from which the overloads of the fan-out functions are made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeAlias, TypeVar, TypeVarTuple

from temporal_threads.fanout.options import ActivityOptions, Method
from temporal_threads.fanout.paging import Paged
from temporal_threads.fanout.report import FailedItem
from temporal_threads.locks.api.rate_limit import RateLimit
from temporal_threads.threads.child.placement import ChildWorkflow

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Item = TypeVar("Item")
Args = TypeVarTuple("Args")

Items: TypeAlias = Sequence[Item] | Paged[Item]

Rows: TypeAlias = Sequence[T | Exception | BaseException]
"""What a ``@per_batch`` function returns, if it has a result for each item."""

OnFailed: TypeAlias = (
    Callable[[list[FailedItem[Item]]], object]
    | Callable[[list[FailedItem[Item]], *Args], object]
    | Method[object]
    | str
)


class PerBatch(Protocol[T_co]):
    """A ``@per_batch`` function, whose signature is that of the ``Callable`` in brackets."""

    __per_batch__: Literal[True]

    @property
    def __call__(self) -> T_co: ...


class _CommonOptions(ActivityOptions, total=False):
    concurrency: int
    batch_size: int | None
    rate: RateLimit | None


class MapOptions(_CommonOptions, total=False):
    """The options of ``parallel_map`` whose types do not depend on its function."""

    placement: ChildWorkflow | None


class ReduceOptions(_CommonOptions, total=False):
    """The options of ``map_reduce`` whose types do not depend on its function."""

    tolerated_failures: int | None


class EachOptions(MapOptions, ReduceOptions, total=False):
    """The same for ``for_each`` and ``parallel_stream``."""
