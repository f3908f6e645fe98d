"""Telling whether a worker's workflows are being signalled many times a second."""

import time
from collections import deque

# At a lower rate, a shutdown seldom meets a task on its way, as that takes some milliseconds.
_HEAVY_SIGNALS = 8
_HEAVY_SECONDS = 4.0


class SignalTraffic:
    """The times of the latest signals that one worker has handled. Any thread may use it."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=_HEAVY_SIGNALS)

    def count(self) -> None:
        self._times.append(time.monotonic())

    def is_heavy(self) -> bool:
        is_full = len(self._times) == _HEAVY_SIGNALS
        return is_full and time.monotonic() - self._times[0] < _HEAVY_SECONDS
