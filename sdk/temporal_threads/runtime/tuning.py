"""The timings and caps that the library's own tests change, to reach a state in seconds."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Timings and caps, which the plugin hands to everything that it runs.

    This is not part of the public interface. Several of these decide which commands a workflow
    sends, so a history replays only with the values that it was recorded with.
    """

    paced_round_trip_seconds: float = 0.07
    """A signal that takes longer may have been paced, as two paced trips take 100 ms.

    With 0, wake signals are sent on any server.
    """

    held_signal_seconds: float = 300.0
    """How long continue-as-new may hold back a handler's signal while it waits for threads."""
    threads_per_task: int = 20_000
    """The most threads that one workflow task may spawn. Making them takes a third of a second."""
    work_per_task: int = 20_000
    """The work after which threads wait for the next workflow task. ``Workload`` has the unit."""

    fan_out_silence_seconds: float = 10.0
    """How long a fan-out may go without any result before it logs the likely cause."""
    fan_out_starts_per_task: int = 200
    """Keeps a fan-out's workflow tasks short, however high its concurrency."""
    fan_out_wind_down_seconds: float = 1.0
    """How long a fan-out's long run waits for its activities, before it hands over without them."""

    first_repeat_seconds: float = 55.0
    """When an unanswered lock request is first sent again.

    A terminated lock is promised a successor within a minute. The repeat comes as late as that
    allows, because it costs about as much as a hand-off.
    """
    try_answer_seconds: float = 30.0
    """How long a caller that will not queue waits for a lock that nobody may be serving."""
    lock_idle_seconds: float = 30.0
    """How long a lock's workflow stays open with no holder, waiter or member."""
    quiet_probe_seconds: float = 1800.0
    """How often a lock checks on a holder that its host watches, in case that host has died."""
    host_look_seconds: float = 30.0
    """How often a lock host asks the server which other hosts there are."""
    loan_term_seconds: float = 60.0
    """How long a pool keeps a member's mutex that it has borrowed.

    Loans end so that an unused mutex can close, and so that a terminated one is restarted before
    the server forgets it.
    """
    loan_repeat_seconds: float = 10.0
    """The least time between a pool's repeats of its unanswered requests for mutexes."""
    priority_ageing_seconds: float = 3600.0
    """How long a request for a lock waits before it rises by one priority level."""
    group_arrival_seconds: float = 30.0
    """How long a pool waits for the rest of a group's requests, before it has them asked anew."""
    deadlock_search_seconds: float = 5.0
    """How long a holder waits for another lock before it searches for a deadlock."""
    host_restart_seconds: float = 1.0
    """The first pause before a lock host that has failed is restarted. Each later one doubles."""
    max_waiters: int = 5_000
    """How many requests one lock queues."""
    max_table_bytes: int = 1_900_000
    """The room for a lock's requests and members. The rest of a payload is for unsent notices."""
    status_answer_seconds: float = 5.0
    """How long to wait for a lock's state. A lock cached on a dead host takes two seconds."""

    heartbeat_timeout_seconds: float = 20.0
    """How long a process that holds a lock may be silent, unless it passes ``patience``.

    With the default grace period, a killed process frees its lock within 30 s.
    """
    server_patience_seconds: float = 10.0
    """How long a process goes on trying to reach the server, where giving up costs only time."""
    reconnect_seconds: float = 8.0
    """How long after an outage a process that has lost its lease has to say that it still runs."""
    rate_linger_seconds: float = 3.0
    """How long a process goes on serving locks after it has called a rate limit.

    Without this, a script that takes tokens in a loop would start a worker for each take.
    """
    max_extensions: int = 1_000
    """How often a process may extend a lease. Each is an update, and the server limits those."""
