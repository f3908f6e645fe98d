"""How much a fan-out puts in one payload, and converts in one workflow task."""

from __future__ import annotations

from collections.abc import Sequence

from temporal_threads.errors import LimitError
from temporal_threads.fanout.values import JSON_METADATA

VALUE_OVERHEAD = 10
"""The most bytes that packing adds to a value: its tag, its length and its index."""

MAX_COST_PER_MESSAGE = 100_000
"""The ``conversion_cost`` that a caller can afford in one workflow task.

It takes far less than the two seconds after which temporalio reports a deadlock.
"""
MIN_COST_PER_VALUE = 10
_MAX_COST_PER_VALUE = 100

_MESSAGE_OVERHEAD = 4096


class PayloadSizes:
    """The most bytes that each part of a fan-out's messages may take.

    The parts that travel in one message never add up to more than ``max_payload``.
    """

    def __init__(self, max_payload: int) -> None:
        # The messages are JSON, which writes bytes as base64 and so grows them by a third.
        room = max(max_payload * 3 // 4 - _MESSAGE_OVERHEAD, max_payload // 2)
        self.value = room * 7 // 8
        """For one item, one result, one page or one delivery."""
        self.total = self.value // 2 - VALUE_OVERHEAD
        """For results that are combined into one. Two such go in the payload that combines them."""
        self.batch = room // 8
        """For the items of a batch, or for all of its results but the last."""
        self.args = room // 32
        """For the arguments that every item shares, and again for those of the loader."""
        self.carried = self.value + room // 32
        """For the items that one run of the fan-out's workflow hands to the next."""
        self.seen_pages = room // 64
        """For the fingerprints of the loader's pages, which go to the next run with those items."""


def packed_size(values: Sequence[bytes]) -> int:
    """Give the most bytes that the serialized ``values`` can take once they are packed."""
    return sum(map(len, values)) + VALUE_OVERHEAD * len(values)


def conversion_cost(value: bytes) -> int:
    """Estimate the CPU time that converting a serialized value takes, in arbitrary units.

    The estimate follows the size, because a record with fields costs ten times as much as a number.
    """
    return min(max(len(value) - len(JSON_METADATA), MIN_COST_PER_VALUE), _MAX_COST_PER_VALUE)


def too_large(what: str, size: int, max_size: int, fix: str = "") -> LimitError:
    """Make the error for a value that does not fit in a payload."""
    return LimitError(
        f"{what} takes {size:,} bytes, and a fan-out can carry {max_size:,} in one payload: "
        + (fix or "keep the data in a store and pass its key"),
        limit="payload_bytes",
    )


def results_overflow(activity_type: str) -> LimitError:
    """Make the error for results that together do not fit in the fan-out's history."""
    return LimitError(
        f"the results of {activity_type}() come too large at once for one history: lower "
        "concurrency, or store each result and use for_each()",
        limit="history_bytes",
    )
