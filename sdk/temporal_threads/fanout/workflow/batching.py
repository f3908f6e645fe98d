"""Choosing the size of a batch from how fast earlier items ran. This module does no I/O."""

from __future__ import annotations

import math

from temporal_threads.proto.fanout_pb2 import ItemSpeed

MAX_BATCH = 1000

SLICE_SECONDS = 1.0
"""A batch starts no further item after this long, unless the caller has set ``batch_size``."""

_TARGET_SECONDS = 0.5
# In a shorter batch, most of the time goes on the activity itself. So idle slots are no reason to
# make batches shorter than this.
_WORTHWHILE_SECONDS = 0.1
# Each new measurement multiplies the earlier ones by this.
_DECAY = 0.7
# So many results fit in a payload if they have 10 KB each.
_UNMEASURED_ROWS = 100


def record_speed(speed: ItemSpeed, items: int, seconds: float, result_bytes: int) -> None:
    """Add a measurement to ``speed``: ``items`` took ``seconds``, and gave ``result_bytes``."""
    speed.items = speed.items * _DECAY + items
    speed.seconds = speed.seconds * _DECAY + seconds
    speed.result_bytes = speed.result_bytes * _DECAY + result_bytes


def batch_size(speed: ItemSpeed, waiting: int, free_slots: int, outcome_bytes: int) -> int:
    """Give the number of items that take about half a second.

    It is lower where that spreads the ``waiting`` items over the free slots, or where their
    results would take more than ``outcome_bytes``.
    """
    if not speed.items:
        return 1
    per_second = speed.items / max(speed.seconds, 1e-9)
    share = max(math.ceil(waiting / free_slots), per_second * _WORTHWHILE_SECONDS)
    fitting = outcome_bytes * speed.items / max(speed.result_bytes, 1)
    return max(int(min(MAX_BATCH, per_second * _TARGET_SECONDS, share, fitting)), 1)


def rows_per_call(speed: ItemSpeed, outcome_bytes: int) -> int:
    """Give the size of a batch of a ``@per_batch`` function whose results go to the caller.

    Speed has no part in it, because most of such a call's time does not depend on its size.
    """
    if not speed.result_bytes:
        return _UNMEASURED_ROWS
    return max(int(min(MAX_BATCH, outcome_bytes * speed.items / speed.result_bytes)), 1)
