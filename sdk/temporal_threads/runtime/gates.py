"""Every gate that keeps the histories of an earlier release replaying.

A gate is a ``workflow.patched`` call. It is closed while a history that was recorded without it is
replayed, and stays closed for the rest of that run. Otherwise it is open, and the first call in a
run writes a marker. So ask only where the old and the new path part, and only in a run that has
used the library. See docs/guides/contributing/compatibility.md.
"""

from __future__ import annotations

from enum import Enum

from temporalio import workflow


class ReplayGate(Enum):
    """One gate for each area, so that an old path taken in one does not close the others."""

    CANCELLATION = "temporal-threads.cancellation-2"
    """A workflow's cancel that meets an activity or a child is also an ``Exception``."""
    CONTINUE_AS_NEW = "temporal-threads.continue-as-new-2"
    """Signals and updates that come during continue-as-new, and large backlogs, are not lost."""
    THREADS = "temporal-threads.threads-2"
    """Corrections to what threads, variables and ``select`` raise, wait for and report."""
    LIMITS = "temporal-threads.limits-2"
    """More work is refused, or spread over workflow tasks, before it passes a limit."""
    LEASES = "temporal-threads.leases-2"
    """Who owns a lease, which work is under it, and how a caller talks to locks."""
    LOCK_WORKFLOW = "temporal-threads.lock-workflow-2"
    """The decisions of a lock's own workflow, and of a script's proxy."""
    LOCK_WATCH = "temporal-threads.lock-watch"
    """A lock leaves it to its host to watch its holders, and seldom wakes while callers wait."""
    LOCK_TOKENS = "temporal-threads.lock-tokens"
    """A lock's tokens keep up with the clock."""
    LOCK_SPARE_ROOM = "temporal-threads.lock-spare-room"
    """A pool that is full of members still admits some requests."""
    SKIPPED_TIME = "temporal-threads.skipped-time"
    """The run is on the time-skipping server, and avoids what is slow or broken there."""
    TASK_BOUNDARY = "temporal-threads.task-boundary"
    """A task that sends a lock message by local activity is never merged with the next one."""
    FAN_OUT = "temporal-threads.fan-out-2"
    """How a fan-out checks its input, and retries its items."""
    CONTINUED_THREADS = "temporal-threads.continued-threads"
    """A ``@thread`` function may continue as new, and unhandled interrupts reach the next run."""
    CHANNEL_ARGUMENTS = "temporal-threads.channel-arguments"
    """A channel may be passed to a child workflow. The first release raises ``TypeError``."""
    COMMANDS = "temporal-threads.commands"
    """An operator's pause or cancel takes effect. A worker of the first release ignores it."""
    DEADLOCKS = "temporal-threads.deadlocks"
    """A request gives up to break a deadlock. A worker of the first release ignores that signal."""
    HELD_SIGNALS = "temporal-threads.held-signals"
    """The first task of a run that has signals to redeliver is never merged with the next one."""
    EARLY_HANDLERS = "temporal-threads.early-handlers"
    """A handler that starts before the run method waits for that method's variables."""

    def is_open(self) -> bool:
        """Whether to take the new path. Code that may send no command, as in a query, takes it."""
        if workflow.unsafe.is_read_only():
            return True
        if self is ReplayGate.EARLY_HANDLERS:
            # If two tasks were merged (see compat.task_merging), their replay does not ask this
            # gate where they did. A replay skips a marker that nobody asks for if it is deprecated.
            workflow.deprecate_patch(self.value)
        return workflow.patched(self.value)
