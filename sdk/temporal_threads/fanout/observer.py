"""What a fan-out's workflow tells whoever watches it."""

from temporal_threads.runtime.run import Run


class FanOutObserver:
    """Is told when items end. This one does nothing; ``observe`` replaces it.

    An observer sends no command, wakes no task and draws nothing from ``workflow.random()``.
    """

    def __init__(self, run: Run) -> None:
        pass

    def items_ended(self, activity: str, succeeded: int, failed: int) -> None:
        """This many more items of ``activity`` have succeeded, and this many have failed."""
