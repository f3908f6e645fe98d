"""Telling a lock that a script or an activity still runs, though its own lease has ended."""

from temporal_threads.locks.in_activity.reporter import WorkReporter
from temporal_threads.runtime.text import clip


class ProcessReporter(WorkReporter):
    """Reports the holder itself. The name that ``join`` gets says what kind of code it is."""

    def _description(self) -> str:
        return f"{clip(', '.join(self._activity_types))} on {clip(self._client().identity)}"
