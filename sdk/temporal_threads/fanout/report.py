"""What ``for_each`` returns."""

from __future__ import annotations

from dataclasses import dataclass

LISTED_FAILURES = 100


@dataclass(frozen=True)
class ItemFailure:
    """The item at ``index``, counted from 0, used up its attempts.

    ``error`` is an ``ApplicationError`` whose ``type`` names what was raised, or Temporal's
    ``TimeoutError``.
    """

    index: int
    error: BaseException


@dataclass(frozen=True)
class Report:
    """``failures`` holds the hundred with the lowest indexes, in order; ``failed`` counts all."""

    succeeded: int
    failed: int
    failures: tuple[ItemFailure, ...]
