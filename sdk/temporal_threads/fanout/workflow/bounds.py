"""How much one run of a fan-out's workflow may hold, and when it has to continue as new."""

from __future__ import annotations

from temporal_threads.fanout.sizes import PayloadSizes
from temporal_threads.proto.fanout_pb2 import FanOutState
from temporal_threads.runtime import shares
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.run import Run

# Items that share activities may fill the window this many times. Their outcomes could all come in
# one workflow task, which has to stay short.
_BATCHED_WINDOWS = 10


class RunBounds:
    """The limits of one run, which follow from the server's limits and from the job.

    The *window* is the items that the run holds, whether they are waiting or running.
    """

    def __init__(self, run: Run, state: FanOutState) -> None:
        self._run = run
        self._state = state
        budget = run.part(Budget)
        limits = self._limits = budget.limits
        self.sizes = PayloadSizes(budget.max_payload)
        self.window_items = max(int(limits.history_events * shares.FAN_OUT_WINDOW_ITEMS), 1)
        self.batched_items = self.window_items * _BATCHED_WINDOWS
        self.window_bytes = int(limits.history_bytes * shares.FAN_OUT_WINDOW_BYTES)
        self.max_concurrency = min(limits.pending, self.window_items)

    @property
    def concurrency(self) -> int:
        """The most activities or threads of items that may run at once."""
        return min(self._state.concurrency or self._state.job.concurrency, self.max_concurrency)

    def failure_bytes(self, count: int) -> int:
        """Give the most bytes that the failures of an activity of ``count`` items may take."""
        state, room = self._state, self._limits.history_bytes * shares.FAN_OUT_FAILURE_BYTES
        # A long page can take the number of items that have yet to end beyond the usual bound.
        most_items = max(self.batched_items, state.loaded - state.succeeded - state.failed)
        return max(int(room * max(1 / self.concurrency, count / most_items)), 1)

    def can_carry(self, size: int) -> bool:
        """Whether items and subtotals of ``size`` bytes fit in the argument of the next run."""
        return size <= self.sizes.carried

    def history_is_long(self, peak_size: int, stretch: int = 1) -> bool:
        """Whether the run should wind down, given the most bytes of items that it had at once.

        With ``stretch``, it may be that many times as long as usual.
        """
        info, limits = self._run.info, self._limits
        events = limits.history_events * shares.FAN_OUT_RUN_EVENTS * stretch
        # Large items get a longer run. Otherwise the run would end before all its slots had filled.
        size = limits.history_bytes * shares.FAN_OUT_RUN_BYTES * stretch + min(
            2 * peak_size, self.window_bytes
        )
        return info.get_current_history_length() > events or info.get_current_history_size() > size
