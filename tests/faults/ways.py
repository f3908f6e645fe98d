"""The ways to run work under a lease. A round takes one from each of five groups."""

from dataclasses import dataclass, replace

BLOCK, AWAITED, FROM_TASK, FROM_HANDLER = "block", "awaited", "from-task", "from-handler"
CARRIED = "carried"
IN_LINE, GATHER = "in-line", "gather"
DIRECT, THREAD, CHILD = "direct", "thread", "child"
CHILD_THREAD, FAN_OUT = "child-thread", "fan-out"
LOCAL, HEARTBEATING, PLAIN = "local", "heartbeating", "plain"
BLOCKING, SUBPROCESS, TO_THREAD = "blocking", "subprocess", "to-thread"
SINGLE, READER, PRIORITY, SEVERAL = "single", "reader", "priority", "several"

# The plainest way of each group comes first. The numbers are weights.
_GROUPS = {
    "hold": {BLOCK: 7, AWAITED: 2, FROM_TASK: 1, FROM_HANDLER: 1, CARRIED: 2},
    "task": {IN_LINE: 7, GATHER: 1},
    "start": {DIRECT: 10, THREAD: 1, CHILD: 1, CHILD_THREAD: 1, FAN_OUT: 1},
    # Only the library's guard can stop a plain activity, and nothing can stop the last three.
    "via": {LOCAL: 6, HEARTBEATING: 2, PLAIN: 2, BLOCKING: 1, SUBPROCESS: 1, TO_THREAD: 1},
    "terms": {SINGLE: 5, READER: 3, PRIORITY: 2, SEVERAL: 2},
}
WAYS = tuple(way for group in _GROUPS.values() for way in group)

SCRIPT, BATCH = "script", "batch"
"""These stand for ``via`` in a script, and in a fan-out, which has no local activities."""


@dataclass(frozen=True)
class Way:
    """How one round holds its lease, and runs its critical section."""

    hold: str = BLOCK
    """Who takes the lease: a block, the code itself, or a task or update handler that then ends.

    A carried lease has a block in each of two runs, and the section runs in both.
    """
    task: str = IN_LINE
    """Whether the holder awaits the work, or leaves it to a bare task and may fail meanwhile."""
    start: str = DIRECT
    """What stands between that task and the activity."""
    via: str = LOCAL
    """The kind of activity."""
    terms: str = SINGLE
    """What it asks for. ``SEVERAL`` is two mutexes, two permits or both of the pool's members."""

    @classmethod
    def draw(cls, random, allowed):
        """A group with no way among the ``allowed`` gets its plainest."""
        chosen = []
        for group in _GROUPS.values():
            ways = [way for way in group if way in allowed] or [*group][:1]
            chosen += random.choices(ways, [group[way] for way in ways])
        way = cls(*chosen)
        return replace(way, via=BATCH) if (way.start, way.via) == (FAN_OUT, LOCAL) else way
