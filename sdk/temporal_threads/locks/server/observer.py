"""The hook through which ``observe`` sees a lock's table change."""

from __future__ import annotations

from temporal_threads.locks.table.table import Table
from temporal_threads.runtime.run import Run


class TableObserver:
    """Is told of changes in a lock's own workflow. This one does nothing; ``observe`` replaces it.

    An observer sends no command, wakes no task and draws nothing from ``workflow.random()``.
    """

    def __init__(self, run: Run) -> None:
        pass

    def lock_changed(self, table: Table, namespace: str) -> None:
        """See the table after a step, in which the lock acted on a batch of signals and timers."""
