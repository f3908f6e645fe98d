"""Go's wait group."""

from typing import NoReturn

from temporal_threads.runtime.driver import WaitReason, checkpoint
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.run import current_run
from temporal_threads.runtime.timers import deadline_after
from temporal_threads.runtime.waiting import TIMED_OUT, Notifier, WaitQueue, park
from temporal_threads.threads.tree import make_caller_a_thread


class WaitGroup:
    """A count of unfinished jobs that threads can wait on until it is zero, as in Go.

    Call ``add`` before starting each job, and ``done`` in the job's ``finally`` block. Make the
    group in workflow code. It belongs to one run, and cannot be passed to a child workflow.
    """

    def __init__(self) -> None:
        self._run = current_run()
        self._count = 0
        self._waiters: Notifier = WaitQueue()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a wait group belongs to one workflow run, and cannot be copied")

    @property
    def count(self) -> int:
        """The number of unfinished jobs. It starts at zero."""
        return self._count

    def add(self, delta: int = 1) -> None:
        """Add ``delta`` to the count, and wake every waiter if the count is then zero.

        Raises:
            ValueError: The count would be negative. It is left as it was.
            TypeError: ``delta`` is not an integer.
        """
        if not isinstance(delta, int):
            raise TypeError(f"a wait group counts in integers, not {delta!r}")
        if self._count + delta < 0:
            raise ValueError(
                f"the wait group's count would be {self._count + delta}: call add() before "
                "starting the work, and done() once for each"
            )
        self._count += delta
        if not self._count:
            self._waiters.wake_all(None)

    def done(self) -> None:
        """Subtract one from the count. Raises ``ValueError`` if the count is already zero."""
        self.add(-1)

    async def wait(self, *, timeout: Duration | None = None) -> None:
        """Wait until the count is zero, even if only for a moment.

        Args:
            timeout: The longest wait, as a ``timedelta`` or in seconds. ``None`` is no limit.

        Raises:
            TimeoutError: The count did not reach zero within the timeout.
        """
        deadline = deadline_after(timeout)
        checkpoint(self._run)
        if self._count:
            make_caller_a_thread()
            woken = await park(
                self._run, [(self._waiters, None)], deadline, reason=self._wait_reason
            )
            if woken is TIMED_OUT:
                raise TimeoutError(f"the wait group's count is still {self._count} at the timeout")

    def _wait_reason(self) -> WaitReason:
        return WaitReason("wait_group", f"a wait group at {self._count:,}")
