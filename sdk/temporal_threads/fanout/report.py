"""The report that ``for_each`` returns, and the failed items that ``on_failed`` gets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)

LISTED_FAILURES = 100
"""The most failures that a report lists."""


@dataclass(frozen=True)
class ItemFailure:
    """The failure of an item that has no attempt left, as a ``Report`` lists it."""

    index: int
    """The item's position in the input, counted from 0."""
    error: BaseException
    """The error of the item's last attempt.

    For an item that runs in an activity, this is an ``ApplicationError`` whose ``type`` names what
    was raised, or Temporal's ``TimeoutError``. It is described by Temporal's default failure
    converter.

    An error of more than 18 KB loses its details and its cause. The errors of running batches also
    share 4 MB, or about 200 bytes for each item. Past that they lose their stack traces, then their
    causes and details, and then the ends of their messages.
    """


@dataclass(frozen=True)
class FailedItem(Generic[T_co]):
    """An item that has failed and has no attempt left, as a fan-out's ``on_failed`` gets it."""

    item: T_co
    """The item, converted to the ``T`` of the activity's ``list[FailedItem[T]]`` hint."""
    index: int
    """The item's position in the input, counted from 0."""
    error: BaseException
    """The error of the item's last attempt, in the same form as ``ItemFailure.error``."""
    unreadable: bool = False
    """Whether the item could not be converted to the hinted type, as with an invalid row.

    ``item`` is then what the converter gives without a hint, such as a dict, or else a
    ``RawValue``.
    """


@dataclass(frozen=True)
class Report:
    """How many items of a fan-out succeeded, and how many failed."""

    succeeded: int
    """The number of items that succeeded. Each counts once, however often it ran."""
    failed: int
    """The number of items that failed, including those that ``failures`` does not list."""
    failures: tuple[ItemFailure, ...]
    """The 100 failures with the lowest indexes, in order. To get them all, pass ``on_failed``."""
