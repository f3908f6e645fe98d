"""The report that ``for_each`` returns, and the failed items that ``on_failed`` gets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)

LISTED_FAILURES = 100
"""The most failures that a report lists."""


@dataclass(frozen=True)
class ItemFailure:
    """An item that failed for good. Its ``index`` in the input is counted from 0.

    ``error`` is an ``ApplicationError`` whose ``type`` names what was raised, or Temporal's
    ``TimeoutError``.
    """

    index: int
    error: BaseException


@dataclass(frozen=True)
class FailedItem(Generic[T_co]):
    """An item that failed for good, as a fan-out's ``on_failed`` activity gets it.

    ``index`` and ``error`` are as in ``ItemFailure``.
    """

    item: T_co
    index: int
    error: BaseException
    unreadable: bool = False
    """Whether the item does not convert to the type in the activity's hint, as an invalid row does
    not. It then comes as it would without a hint, such as a dict, or else as a ``RawValue``."""


@dataclass(frozen=True)
class Report:
    """How many items of a fan-out succeeded, and how many failed.

    ``failed`` counts every failed item. ``failures`` lists the hundred with the lowest indexes, in
    order.
    """

    succeeded: int
    failed: int
    failures: tuple[ItemFailure, ...]
