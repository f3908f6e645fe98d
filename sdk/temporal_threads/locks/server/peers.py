"""What a host can tell of the other hosts, from the server's list of a task queue's pollers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from temporalio.api.taskqueue.v1 import PollerInfo

# The list has each poller's build ID. A host of the first release has neither of these.
BUILD_ID = "temporal-threads.lock-host-2"
BRIEF_BUILD_ID = f"{BUILD_ID}.brief"
"""This is for a script or a short command, which does not take over from other hosts."""

# A worker renews each of its polls within a minute, and stays in the list for five.
_POLL_SECONDS = 90


@dataclass(frozen=True)
class Peers:
    """The hosts of one task queue at one moment, by their identities."""

    live: frozenset[str] = frozenset()
    """Those that have polled lately. One that died within the last minutes may be among them."""
    leader: str = ""
    """The one that takes over when another has died."""
    has_older: bool = False
    """Whether one of them is of the first release."""

    @classmethod
    def of(cls, pollers: Sequence[PollerInfo]) -> Peers:
        latest = max((poller.last_access_time.seconds for poller in pollers), default=0)
        live = [
            (poller.identity, poller.worker_version_capabilities.build_id)
            for poller in pollers
            if poller.last_access_time.seconds > latest - _POLL_SECONDS
        ]
        return cls(
            live=frozenset(identity for identity, _ in live),
            leader=min((identity for identity, build in live if build == BUILD_ID), default=""),
            has_older=any(build not in (BUILD_ID, BRIEF_BUILD_ID, "") for _, build in live),
        )
