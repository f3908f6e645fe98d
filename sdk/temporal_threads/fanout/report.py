"""The report that ``for_each`` returns."""

from __future__ import annotations

from dataclasses import dataclass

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
class Report:
    """How many items of a fan-out succeeded, and how many failed.

    ``failed`` counts every failed item. ``failures`` lists the hundred with the lowest indexes, in
    order.
    """

    succeeded: int
    failed: int
    failures: tuple[ItemFailure, ...]
