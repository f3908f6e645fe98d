"""The library's errors.

Each is a Temporal failure: uncaught, it fails the workflow. A client sees an
``ApplicationError`` whose ``type`` is the class name and whose first detail holds the fields.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from google.protobuf.json_format import MessageToDict
from temporalio import workflow
from temporalio.api.failure.v1 import Failure
from temporalio.converter import FailureConverter, PayloadConverter
from temporalio.exceptions import ApplicationError

FIELDS_KEY = "temporal_threads"
"""The key under which a failure's first detail holds an error's fields."""

_MAX_FAILURE_BYTES = 200_000
_MAX_NAMED_FAILURES = 5
# protobuf reads no message that is nested more than 100 deep, and each cause is one level.
_CAUSES_KEPT_AT_EACH_END = 30


@dataclass(frozen=True)
class ThreadInfo:
    """The identity of a thread.

    ``number`` is 0 for the entrypoint, else 1, 2, ... in its parent's spawn order. ``path`` joins
    the numbers from the entrypoint down, as in ``"0.2.1"``.
    """

    number: int
    path: str
    name: str

    @classmethod
    def at(cls, path: str, name: str) -> "ThreadInfo":
        return cls(int(path.rpartition(".")[2]), path, name)

    def __str__(self) -> str:
        return f"thread {self.path} ({self.name})"


class ThreadsError(ApplicationError):
    """The base of every error that the library raises."""

    fields: ClassVar[tuple[str, ...]] = ()

    def __init__(self, message: str, *, non_retryable: bool = False) -> None:
        super().__init__(message, type=type(self).__name__, non_retryable=non_retryable)
        self._not_retried = non_retryable

    def __str__(self) -> str:
        return self.message

    @property
    def non_retryable(self) -> bool:
        """Whether a retry policy should give up at this error."""
        return self._not_retried

    def set_non_retryable(self, non_retryable: bool) -> None:
        self._not_retried = non_retryable

    @property
    def details(self) -> Sequence[Any]:
        return [{FIELDS_KEY: {name: getattr(self, name) for name in self.fields}}]


class ThreadFailedError(ThreadsError):
    """One or more threads failed or were cancelled.

    ``failures`` holds what each raised and ``threads`` which they were, in the same order.
    ``cause`` is ``failures[0]``.
    """

    def __init__(self, threads: Sequence[ThreadInfo], failures: Sequence[BaseException]) -> None:
        self.threads = tuple(threads)
        self.failures = tuple(failures)
        named = zip(threads[:_MAX_NAMED_FAILURES], failures, strict=False)
        message = "; ".join(f"{thread} failed: {_summary(error)}" for thread, error in named)
        if len(failures) > _MAX_NAMED_FAILURES:
            message += f"; and {len(failures) - _MAX_NAMED_FAILURES} more"
        super().__init__(
            message, non_retryable=any(getattr(f, "non_retryable", False) for f in failures)
        )
        self.__cause__ = failures[0]

    @property
    def details(self) -> Sequence[Any]:
        # A Failure has one cause, so the others travel here, as many as a payload can spare.
        payloads = (
            workflow.payload_converter() if workflow.in_workflow() else PayloadConverter.default
        )
        others: list[dict[str, Any]] = []
        size = 0
        for error in self.failures[1:]:
            failure = link = Failure()
            FailureConverter.default.to_failure(shorten_causes(error), payloads, failure)
            while len(others) >= _MAX_NAMED_FAILURES:
                link.stack_trace = ""
                if not link.HasField("cause"):
                    break
                link = link.cause
            size += failure.ByteSize()
            if size > _MAX_FAILURE_BYTES:
                break
            others.append(MessageToDict(failure))
        threads = [[thread.path, thread.name] for thread in self.threads[: len(others) + 1]]
        return [{FIELDS_KEY: {"threads": threads, "other_failures": others}}]


def shorten_causes(error: BaseException) -> BaseException:
    """Cut the middle out of a chain of causes that is too long to be sent, and give ``error``.

    Each thread that a failure passes through adds a link. The outermost and the original remain.
    """
    chain, seen = [error], {id(error)}
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and id(cause) not in seen:
        chain.append(cause)
        seen.add(id(cause))
    if len(chain) > 2 * _CAUSES_KEPT_AT_EACH_END:
        above, below = chain[_CAUSES_KEPT_AT_EACH_END - 1], chain[-_CAUSES_KEPT_AT_EACH_END]
        above.__cause__ = below
        if isinstance(above, ThreadFailedError):
            above.failures = (below, *above.failures[1:])
    return error


def _summary(error: BaseException) -> str:
    """Give the message at the root of a chain of wrappers, such as "Activity task failed"."""
    while error.__cause__ is not None and not isinstance(error, ApplicationError | TimeoutError):
        error = error.__cause__
    return (str(error) or type(error).__name__)[:300]


class ThreadCommandError(ThreadsError):
    """An operator's command for a thread or a fan-out was not carried out, or was not confirmed.

    ``reason`` is one of those that docs/guides/interrupts.md and docs/guides/pipelines.md list.
    Unless it is
    ``"unconfirmed"``, the command has changed nothing and never will.
    """

    fields = ("reason",)

    def __init__(self, message: str, *, reason: str) -> None:
        super().__init__(message, non_retryable=reason != "no_answer")
        self.reason = reason


class VariableScopeError(ThreadsError):
    """Neither this thread nor any of its ancestors has declared ``variable``."""

    fields = ("variable",)

    def __init__(self, message: str, *, variable: str) -> None:
        super().__init__(message, non_retryable=True)
        self.variable = variable


class LimitError(ThreadsError):
    """Going on would pass a limit. ``limit`` names it; the message gives the way out."""

    fields = ("limit",)

    def __init__(self, message: str, *, limit: str) -> None:
        super().__init__(message, non_retryable=True)
        self.limit = limit


class ItemFailedError(ThreadsError):
    """A fan-out gave up at the item at ``index``, when ``failed`` items had failed.

    ``cause`` is that item's error.
    """

    fields = ("index", "failed")

    def __init__(self, message: str, *, index: int, failed: int) -> None:
        super().__init__(message)
        self.index = index
        self.failed = failed


class FanOutError(ThreadsError):
    """A fan-out cannot go on, for a reason that is not the failure of an item.

    For example, ``combine`` has raised, ``on_failed`` has failed, or a ``@per_batch`` function has
    returned a list of the wrong length.
    """


class ChannelClosedError(ThreadsError):
    """The code sent on a closed channel, or received from one that is closed and empty."""


class WouldBlockError(ThreadsError):
    """A ``*_nowait`` call could not go ahead at once."""


class LockError(ThreadsError):
    """The lock on ``resource`` cannot be had. This is the base of the other lock errors."""

    fields: ClassVar[tuple[str, ...]] = ("resource",)

    def __init__(self, message: str, *, resource: str, non_retryable: bool = False) -> None:
        super().__init__(message, non_retryable=non_retryable)
        self.resource = resource


class LockTimeoutError(LockError):
    """``wait_timeout`` passed before the lock was granted. The request has been withdrawn."""


class DeadlockError(LockError):
    """This request and others waited for one another, so it has been withdrawn.

    ``cycle`` has a sentence for each of those requests, beginning with this one. The caller still
    has its leases, and the others go on once it has released them.
    """

    fields = ("resource", "cycle")

    def __init__(
        self, message: str, *, resource: str, cycle: Sequence[str], non_retryable: bool = False
    ) -> None:
        super().__init__(message, resource=resource, non_retryable=non_retryable)
        self.cycle = list(cycle)


class LockLostError(LockError):
    """The lease with fencing token ``token`` ended while its holder still counted on it."""

    fields = ("resource", "token")

    def __init__(
        self, message: str, *, resource: str, token: int, non_retryable: bool = False
    ) -> None:
        super().__init__(message, resource=resource, non_retryable=non_retryable)
        self.token = token
