"""Grouping similar sibling threads into one entry of a tree, and ordering the entries."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")

GROUP_FROM = 5
LIVE_STATUSES = ("running", "pending", "paused", "awaiting_rescue")
OPERATOR_WAITS = ("pause", "rescue")
"""The kinds of wait that only an operator can end, who has to know the thread's path."""

_NUMBER = re.compile(r"\d+")
_STATUS_RANKS = {
    "awaiting_rescue": -1,
    "failed": 0,
    "running": 1,
    "paused": 1,
    "pending": 2,
    "cancelled": 3,
}


def without_numbers(text: str) -> str:
    """Replace each number in ``text``, so that ``worker-1`` and ``worker-27`` compare equal."""
    return _NUMBER.sub("#", text)


def path_key(path: str) -> tuple[int, ...]:
    """Return the sort key of a thread's path, by which ``0.2`` comes before ``0.10``."""
    return tuple(map(int, path.split(".")))


def status_rank(status: str) -> int:
    """Return the sort key of a status. If not all threads can be shown, the lowest keys are."""
    return _STATUS_RANKS.get(status, 4)


def in_reading_order(threads: Iterable[T], describe: Callable[[T], tuple[str, str]]) -> list[T]:
    """Order threads by how much it matters to read their child workflows, if not all can be read.

    ``describe`` gives a thread's status and name. Among those of one status, rare names go first.
    So a thread such as a fan-out's leader is not lost behind hundreds of items.
    """
    keyed = []
    for thread in threads:
        status, name = describe(thread)
        keyed.append(((status_rank(status), without_numbers(name)), thread))
    counts = Counter(key for key, _ in keyed)
    return [each for _, each in sorted(keyed, key=lambda pair: (pair[0][0], counts[pair[0]]))]


def group_similar(
    items: Iterable[T], key: Callable[[T], Hashable], weight: Callable[[T], int] = lambda _: 1
) -> list[list[T]]:
    """Group the items that have the same key, if their weights add up to ``GROUP_FROM`` or more.

    Every other item is returned as a group of one.
    """
    alike: dict[Hashable, list[T]] = {}
    for item in items:
        alike.setdefault(key(item), []).append(item)
    found = []
    for members in alike.values():
        found += [members] if sum(map(weight, members)) >= GROUP_FROM else [[m] for m in members]
    return found
