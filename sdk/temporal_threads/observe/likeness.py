"""When sibling threads are shown as one."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")

GROUP_FROM = 5

_NUMBER = re.compile(r"\d+")
_URGENCY = {"failed": 0, "running": 1, "paused": 1, "pending": 2, "cancelled": 3}


def generic(text: str) -> str:
    """The same for ``worker-1`` and ``worker-27``."""
    return _NUMBER.sub("#", text)


def order(path: str) -> tuple[int, ...]:
    return tuple(map(int, path.split(".")))


def urgency(status: str) -> int:
    """Where not all can be shown, the lowest go first."""
    return _URGENCY.get(status, 4)


def groups(
    items: Iterable[T], key: Callable[[T], Hashable], weight: Callable[[T], int] = lambda _: 1
) -> list[list[T]]:
    """Gather the items that have the same key, unless they are few."""
    alike: dict[Hashable, list[T]] = {}
    for item in items:
        alike.setdefault(key(item), []).append(item)
    found = []
    for members in alike.values():
        found += [members] if sum(map(weight, members)) >= GROUP_FROM else [[m] for m in members]
    return found
