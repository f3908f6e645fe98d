"""Which of a caller's leases cannot be released until which of its waits are over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from temporal_threads.compat.awaits import AwaitGraph, Future, Task
from temporal_threads.locks.protocol.waits import LeaseKey

AT_ONCE_SECONDS = 0.2
"""The delay of a search for a cycle that one caller may have closed alone.

A request that can be granted straight away has been by then.
"""


class HeldLease(NamedTuple):
    """A lease, and the task that is to release it."""

    key: LeaseKey
    granted_by: str
    """The ID of the lock that made the grant, which for a pool's member is the pool."""
    owner: Task
    handle: object = None
    """The user's lease object, if it has no block. Any task that has it may then unlock it."""


def leases_blocked_by(
    graph: AwaitGraph,
    leases: Iterable[HeldLease],
    is_wait: Callable[[Future], bool],
    own_tasks: Collection[Task] = (),
) -> dict[Future, list[HeldLease]]:
    """Give the leases that each wait blocks: all the code that could release them awaits it.

    ``own_tasks`` are the library's, which refer to leases and never unlock them.
    """
    needs = {
        lease.key: (lease, set(filter(is_wait, graph.needed_by(lease.owner)))) for lease in leases
    }
    loose = [lease.handle for lease, waits in needs.values() if waits and lease.handle is not None]
    referrers = graph.tasks_that_refer_to(loose, own_tasks) if loose else {}
    blocked: dict[Future, list[HeldLease]] = defaultdict(list)
    for lease, waits in needs.values():
        if (others := referrers.get(id(lease.handle), set())) is not None:
            for wait in waits.intersection(*map(graph.needed_by, others - {lease.owner})):
                blocked[wait].append(lease)
    return blocked


def may_wait_for_itself(lock_id: str, blocked: Iterable[HeldLease]) -> bool:
    """Say whether a request may need one of the leases that its own run or process has blocked."""
    kind, namespace, _ = lock_id.split(":", 2) if lock_id.count(":") > 1 else ("", "", "")
    # Any mutex of a pool's namespace may be one of its members.
    members = (f"mutex:{namespace}:",) if kind == "pool" else ()
    return any(
        lock_id in (lease.key.lock_id, lease.granted_by) or lease.granted_by.startswith(members)
        for lease in blocked
    )
