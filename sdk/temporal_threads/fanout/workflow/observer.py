"""The hook through which a fan-out's workflow reports to the ``observe`` package."""

from temporal_threads.runtime.run import Run


class FanOutObserver:
    """A listener for the ends of a fan-out's items. It does nothing until ``observe`` replaces it.

    An observer must not change how the workflow replays. It sends no command, wakes no task and
    draws nothing from ``workflow.random()``.
    """

    def __init__(self, run: Run) -> None:
        pass

    def items_ended(self, activity: str, succeeded: int, failed: int) -> None:
        """Record how many more items of ``activity`` have succeeded, and how many have failed."""
