"""What a scope ends with. This is a pure decision; ``Scope.close`` gathers the facts and acts."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Body(Enum):
    """How the scope's own code ended."""

    RETURNED = auto()
    """It returned, or asked to continue as new."""
    CANCELLED = auto()
    """It raised a cancel, or a cancel cut short its wait for its threads."""
    FAILED = auto()


class Abort(Enum):
    """Whether the scope cancelled its own code for any reason but its timeout, and why."""

    NONE = auto()
    THREAD_FAILED = auto()
    """A ``go`` thread or an interrupt handler failed."""
    WITH_ERROR = auto()
    """Something gave the scope an error to end with, as a lost lease does."""


class Outcome(Enum):
    """What leaves the scope."""

    AS_IS = auto()
    """Whatever the code returned or raised."""
    CANCELLED = auto()
    ABORT_ERROR = auto()
    TIMEOUT = auto()
    THREAD_FAILURES = auto()
    THREAD_FAILURES_THEN_CANCEL = auto()
    """The threads' failures, after which the cancel from outside is raised at the next await."""


@dataclass(slots=True)
class ScopeEnd:
    """The facts about a scope, once its threads have ended and its finalizers have run."""

    body: Body
    abort: Abort
    own_cancel: bool
    """The scope's own cancel, for its timeout or for an abort, reached its code."""
    outer_cancel: bool
    """Another cancel came while the scope was open: its thread's, or an enclosing block's."""
    thread_failures: bool
    """Some of its threads failed, and nobody has waited for them."""


def outcome_of(end: ScopeEnd) -> Outcome:
    """Decide what leaves the scope. The first rule that applies wins."""
    cancelled, returned = end.body is Body.CANCELLED, end.body is Body.RETURNED
    if cancelled and end.outer_cancel and end.own_cancel and end.abort is Abort.THREAD_FAILED:
        # A thread's failure interrupted the clean-up, so this must not look like a clean cancel.
        return Outcome.THREAD_FAILURES_THEN_CANCEL
    if cancelled and (end.outer_cancel or not end.own_cancel):
        # A scope may turn only its own cancel into an error. Any other is for the code outside.
        return Outcome.CANCELLED
    if end.abort is Abort.WITH_ERROR:
        return Outcome.ABORT_ERROR
    if end.thread_failures and (returned or (cancelled and end.abort is Abort.THREAD_FAILED)):
        return Outcome.THREAD_FAILURES
    if cancelled or (returned and end.own_cancel):
        # The only cancel of its own that is left is the timeout's, even if the code caught it.
        return Outcome.TIMEOUT
    return Outcome.AS_IS
