"""What a step of the lock asks its workflow to do. The workflow does these in the order given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from temporal_threads.locks.protocol import GoHostRelease
from temporal_threads.proto.locks_pb2 import (
    InUse,
    Notice,
    Recall,
    Release,
    Request,
    State,
    Ticket,
    Validity,
)


class MutexMessage(NamedTuple):
    """A message from a pool to the mutex of one of its members."""

    mutex_id: str
    message: Request | Release | InUse | GoHostRelease
    member: str = ""
    """The member's name. It is set only if a mutex that is not running has to be started."""


@dataclass(frozen=True)
class PublishValidity:
    """Write the memo from which activities learn whether their leases are still valid."""

    validity: Validity


@dataclass(frozen=True)
class SignalMutexes:
    """Send each message by a command, and report each outcome to ``mutex_message_sent``."""

    messages: list[MutexMessage]


@dataclass(frozen=True)
class StartMutexes:
    """Signal-with-start mutexes that a command could not reach. Report to ``activity_finished``."""

    messages: list[MutexMessage]


@dataclass(frozen=True)
class SendNotices:
    """Send each notice to its caller by a command, and report each outcome to ``notice_sent``."""

    notices: list[Notice]


@dataclass(frozen=True)
class ProbeHolders:
    """Find out which of these holders' runs have closed, and tell ``activity_finished``."""

    holders: list[Ticket]


@dataclass(frozen=True)
class RecallLoan:
    """Signal-with-start the pool that has borrowed this mutex. Report to ``activity_finished``.

    This takes the place of a probe: a pool that has closed is started again, and then answers.
    """

    pool_id: str
    recall: Recall


@dataclass(frozen=True)
class SetTimer:
    """Take another step at this time, or sooner."""

    at_ms: int


@dataclass(frozen=True)
class RollOver:
    """Continue as new with this state, and with this validity in the next run's memo."""

    state: State
    validity: Validity


@dataclass(frozen=True)
class CloseLock:
    """Complete the workflow, because the lock has been idle for long enough."""


LockEffect = (
    PublishValidity
    | SignalMutexes
    | StartMutexes
    | SendNotices
    | ProbeHolders
    | RecallLoan
    | SetTimer
    | RollOver
    | CloseLock
)
