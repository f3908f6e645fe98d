"""Guessing how large a sequence's items are, in a small part of the time that converting takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

# Looking at this many values takes less than a tenth of a second.
_MAX_VALUES = 200_000
_ITEMS_PER_PASS = 100
_MAX_DEPTH = 8
_SCALARS = frozenset({int, float, bool, type(None)})
_SCALAR_BYTES = 4


@dataclass(frozen=True)
class SizeEstimate:
    """The rough serialized size of all the items, and of the largest."""

    total: int
    largest: int


def estimate_size(items: Sequence[object]) -> SizeEstimate:
    """Add up the text and numbers in ``items``, or in an even sample if there are too many."""
    walk, stride = _Walk(), max(len(items) // _ITEMS_PER_PASS, 1)
    sizes: list[int] = []
    for offset in range(stride):
        for item in items[offset::stride]:
            sizes.append(walk.size_of(item, _MAX_DEPTH))
            if walk.values_left <= 0:
                return SizeEstimate(sum(sizes) * len(items) // len(sizes), max(sizes))
    return SizeEstimate(sum(sizes), max(sizes, default=0))


class _Walk:
    """A walk through containers and the attributes of objects, which counts what it visits."""

    values_left = _MAX_VALUES

    def size_of(self, value: object, depth: int) -> int:
        self.values_left -= 1
        if type(value) in _SCALARS:
            return _SCALAR_BYTES
        # The sandbox makes isinstance() slow, so the commonest type is looked for first.
        if type(value) is str or isinstance(value, (str, bytes, bytearray)):
            return len(value)
        # The last test ends the walk inside an item that refers to far more than is converted.
        if not depth or callable(value) or self.values_left < -_MAX_VALUES:
            return 0
        if isinstance(value, (list, tuple, set, frozenset)):
            return sum([self.size_of(each, depth - 1) for each in value])
        if not isinstance(value, dict):
            slots = getattr(type(value), "__slots__", ())
            value = getattr(value, "__dict__", None) or {n: getattr(value, n, None) for n in slots}
        return sum([len(str(key)) + self.size_of(each, depth - 1) for key, each in value.items()])
