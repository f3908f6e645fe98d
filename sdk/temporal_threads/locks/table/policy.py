"""The interface between a table and the rules of one kind of lock."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from temporal_threads.locks.protocol import LockMessage
from temporal_threads.locks.table.effects import MutexMessage
from temporal_threads.proto.locks_pb2 import Notice, State, Ticket


class NextGrant(NamedTuple):
    """A waiter that may be granted now, and in a pool the member that it gets."""

    ticket: Ticket
    member: str = ""


class GrantPolicy:
    """Decides which requests a table admits, and which waiter it grants next.

    The table does everything that all locks have in common: places, tokens, deadlines, grace
    periods, notices and size limits. A policy is made for one table. It may read that table and
    call its operations, but not from its constructor, and it never writes the table's fields.
    Whatever it keeps has to be written by ``save`` or be derivable from the tickets.

    A policy must be deterministic, and must not look at every waiter for each message. Each
    method's default does nothing, so this base class admits every request and grants none.
    """

    # Decisions.

    def conflict(self, ticket: Ticket) -> str | None:
        """Say why a new request's terms conflict with those of the lock, if they do."""
        return None

    def next_grant(self) -> NextGrant | None:
        """Choose a waiter to grant. The table grants it, and asks again until it gets None."""
        return None

    def take_outcome(self, grant: NextGrant) -> Notice.Outcome:
        """Say how the previous lease ended on what is about to be granted.

        ``holder_removed`` later finds on the ticket what the next holder is to be told.
        """
        return Notice.UNKNOWN

    def reserved_bytes(self, newcomer: Ticket | None) -> int:
        """Give the room needed for the policy's own state, and for tickets to grow when granted.

        ``newcomer`` is a request that the table is about to admit.
        """
        return 0

    # What has happened in the table.

    def receive(self, message: LockMessage, now: int) -> None:
        """See a message before the table acts on it."""

    def advance(self, now: int) -> None:
        """See the time. The table calls this before each round of grants."""

    def enqueued(self, ticket: Ticket) -> None:
        """A ticket has joined the waiters, either as a new request or from a saved state."""

    def admitted(self, ticket: Ticket, now: int) -> None:
        """A new request has been enqueued. One that will not wait may be refused here."""

    def dequeued(self, ticket: Ticket) -> None:
        """A ticket has left the waiters, for any reason."""

    def granted(self, ticket: Ticket) -> None:
        """The ticket that ``next_grant`` chose now holds the lock."""

    def holder_removed(self, ticket: Ticket) -> None:
        """A holder has left the table, so what it held is free."""

    def annotate_grant(self, notice: Notice) -> None:
        """Add the policy's own fields to a grant that is to be sent."""

    def grant_undeliverable(self, grant: Notice, now: int) -> None:
        """The caller could not be signalled. The table itself takes back a lease."""

    # What the lock does in each step.

    def end_batch(self, new_id: Callable[[], str]) -> None:
        """Do the work that is needed only once for each batch of messages."""

    def take_mutex_message(self, *, rolling_over: bool) -> MutexMessage | None:
        """Give the next message to send to another lock."""
        return None

    def next_due(self) -> int | None:
        """Give the time at which ``advance`` next has something to do."""
        return None

    @property
    def idle(self) -> bool:
        """Whether nothing of the policy's would be lost if the lock's workflow ended."""
        return True

    @property
    def needs_probes(self) -> bool:
        """Whether someone who is not in this table waits for one of its holders."""
        return False

    def obstructing_waiters(self) -> list[Ticket]:
        """Give the waiters for whose sake something that is free is kept from later requests.

        Their runs are watched as holders' are. Any other closed waiter is found at its grant.
        """
        return []

    @property
    def has_settings(self) -> bool:
        """Whether an operator has set something that only a host of ``LAB_VERSION`` would heed."""
        return False

    # The policy's own state.

    def save(self, state: State) -> None:
        """Write the policy's own fields of ``state``."""

    def check(self) -> None:
        """Assert the policy's invariants."""

    def other_occupants(self) -> str:
        """Say what fills the table besides its waiters, for a caller who finds no room."""
        return ""

    def in_rank(self) -> Iterable[list[Ticket]] | None:
        """Give the waiters lazily in rank, with a group's together. None means in arrival order."""
        return None

    def headline(self) -> str:
        """Say what the lock is, for people to read, if it is of a kind that has no holders."""
        return ""

    def counts(self) -> dict[str, int]:
        """Give figures for people to read beside the holders and waiters, by their captions."""
        return {}
