"""How much one run of a fan-out's workflow may hold, and when it has to continue as new."""

from __future__ import annotations

from temporal_threads.fanout.sizes import PayloadSizes
from temporal_threads.fanout.workflow.backlog import Backlog
from temporal_threads.proto.fanout_pb2 import FanOutJob
from temporal_threads.runtime import shares
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.run import Run


class RunBounds:
    """The limits of one run, which follow from the server's limits and from the job.

    The *window* is the items that the run holds, whether they are waiting or running.
    """

    def __init__(self, run: Run, job: FanOutJob) -> None:
        self._run = run
        budget = run.part(Budget)
        limits = self._limits = budget.limits
        self.sizes = PayloadSizes(budget.max_payload)
        self.window_items = max(int(limits.history_events * shares.FAN_OUT_WINDOW_ITEMS), 1)
        self.window_bytes = int(limits.history_bytes * shares.FAN_OUT_WINDOW_BYTES)
        self.concurrency = min(job.concurrency, limits.pending, self.window_items)
        """The most work activities that may run at once."""

    def can_carry(self, backlog: Backlog) -> bool:
        """Whether ``backlog`` fits in the argument of the next run."""
        return backlog.size <= self.sizes.carried

    def history_is_long(self, peak_running_size: int) -> bool:
        """Whether the run should wind down, given the most bytes of items that ran at once."""
        info, limits = self._run.info, self._limits
        # Large items get a longer run. Otherwise the run would end before all its slots had filled.
        size = limits.history_bytes * shares.FAN_OUT_RUN_BYTES + min(
            2 * peak_running_size, self.window_bytes
        )
        return (
            info.get_current_history_length() > limits.history_events * shares.FAN_OUT_RUN_EVENTS
            or info.get_current_history_size() > size
        )
