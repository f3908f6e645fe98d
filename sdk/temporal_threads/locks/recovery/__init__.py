"""What a new lock workflow takes over from a run that was terminated, cancelled, failed or reset.

The state is read from that run's history, and not by a query. So recovery needs no replay, and
works even if the run was terminated because it could not be replayed.
"""

from temporal_threads.locks.recovery.predecessor import copied_signals, inherited_state

__all__ = ["copied_signals", "inherited_state"]
