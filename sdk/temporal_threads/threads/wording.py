"""How a wait's reason names the things that it is for."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from temporal_threads.errors import ThreadInfo
from temporal_threads.runtime.text import clip

_MOST_NAMED = 3


def named(thread: ThreadInfo) -> str:
    return f"thread {thread.path} ({clip(thread.name)})"


def listed(names: Iterable[str], count: int) -> str:
    """Join the first few of ``count`` names, and say how many more there are."""
    more = f" and {count - _MOST_NAMED:,} more" if count > _MOST_NAMED else ""
    return ", ".join(islice(names, _MOST_NAMED)) + more
