"""Reading the values that ``map_reduce`` combines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any, get_origin

from temporalio.converter import PayloadConverter

from temporal_threads.fanout import values


def deserialize_totals(
    converter: PayloadConverter, totals: Collection[bytes], hint: type | None
) -> list[Any]:
    """Convert serialized results or totals back to values of the type ``hint``.

    temporalio's default converter reads a ``Counter`` as a plain dict, which cannot be added.
    """
    read = values.deserialize(converter, totals, hint)
    if (get_origin(hint) or hint) is Counter:
        return [Counter(each) if type(each) is dict else each for each in read]
    return read
