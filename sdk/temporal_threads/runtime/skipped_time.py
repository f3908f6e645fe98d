"""Letting workflow code know that its server skips time, in a way that replays anywhere."""

from temporalio import workflow

from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import find_run


def time_is_skipped() -> bool:
    """Say whether this run is on the time-skipping server, where an hour costs as much as a year.

    Only there is the gate ever passed, so its marker tells a replay which server it was.
    """
    may_be = workflow.unsafe.is_replaying() or find_run().settings.skips_time
    return may_be and ReplayGate.SKIPPED_TIME.is_open()
