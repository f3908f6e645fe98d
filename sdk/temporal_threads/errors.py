"""The library's errors."""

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
    """The identity of a thread. As a string, it reads like ``thread 0.2 (charge)``."""

    number: int
    """0 for the entrypoint, or else the thread's position in its parent's spawn order, from 1."""
    path: str
    """The thread numbers from the entrypoint down to this thread, as in ``"0.2.1"``."""
    name: str
    """The ``name`` that the thread was spawned with, or else the name of its function."""

    @classmethod
    def at(cls, path: str, name: str) -> "ThreadInfo":
        """Make the identity of the thread at ``path``, whose last part is its number."""
        return cls(int(path.rpartition(".")[2]), path, name)

    def __str__(self) -> str:
        return f"thread {self.path} ({self.name})"


class ThreadsError(ApplicationError):
    """The base class of the library's errors.

    Each is a Temporal failure, so one that nobody catches fails the workflow. It keeps its class
    and its fields when it passes between threads, also from a child-workflow thread.

    A client sees an ``ApplicationError`` whose ``type`` is the class name. The error's fields are
    in ``details[0]["temporal_threads"]``.
    """

    fields: ClassVar[tuple[str, ...]] = ()
    """The names of the attributes that travel in ``details``."""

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
        """Change ``non_retryable``, as when the error is rebuilt from a failure."""
        self._not_retried = non_retryable

    @property
    def details(self) -> Sequence[Any]:
        """One dictionary, which has the error's fields under the key ``"temporal_threads"``."""
        return [{FIELDS_KEY: {name: getattr(self, name) for name in self.fields}}]


class ThreadFailedError(ThreadsError):
    """One or more threads failed or were cancelled.

    ``cause`` is the first of ``failures``. For a cancelled thread, that is Temporal's
    ``CancelledError``. This error is ``non_retryable`` if any of the failures is.

    A thread's error has the same class in both placements. The library's errors, Temporal's errors
    and ``TimeoutError`` keep their class and fields. Any other becomes an ``ApplicationError``,
    whose ``type`` defaults to the original class name. An exception group is unwrapped.

    When this error leaves a workflow, it keeps as many of its failures as fit in 200 KB. A long
    chain of causes keeps its first 30 and its last 30.
    """

    def __init__(self, threads: Sequence[ThreadInfo], failures: Sequence[BaseException]) -> None:
        self.threads = tuple(threads)
        """The threads that failed, in the same order as ``failures``."""
        self.failures = tuple(failures)
        """The error of each of those threads."""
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
    """An operator's command for a thread or a fan-out was refused, or was not confirmed.

    ``ThreadControl`` and ``FanOutControl`` raise it. Unless ``reason`` is ``"unconfirmed"``, the
    command has changed nothing and never will.
    """

    fields = ("reason",)

    def __init__(self, message: str, *, reason: str) -> None:
        super().__init__(message, non_retryable=reason != "no_answer")
        self.reason = reason
        """Why the command was not carried out. Any command can give these reasons:

        - ``no_workflow``: there is no such workflow.
        - ``closed``: the workflow's run has closed.
        - ``ended``: the thread or the fan-out has ended.
        - ``no_answer``: no worker answered in time, or the workflow's task is failing.
        - ``no_codec``: the client lacks the workflow's payload codec.
        - ``unconfirmed``: the command was sent, but no worker has confirmed it. A thread's command
          still takes effect, unless the thread changes first. A fan-out's command may take effect,
          and is safe to repeat.

        A command for a thread can also give these:

        - ``no_thread``: no thread has had that path.
        - ``wrong_state``: the command does not apply, like a retry of a running thread.
        - ``wrong_result``: the result of a skip is not of the thread's return type.
        - ``no_arguments``: a retry needs a child workflow's last run, which the server has deleted.
          Retry with ``from_start``.
        - ``no_plugin``: the worker lacks ``ThreadsPlugin``.
        - ``old_worker``: the worker's version of the library takes no commands.

        ``FanOutControl`` lists the further reasons of a command for a fan-out.
        """


class VariableScopeError(ThreadsError):
    """Neither the calling thread nor any of its ancestors has declared the variable.

    ``Variable.peek`` also raises it if the owner is in another workflow. It is not retried.
    """

    fields = ("variable",)

    def __init__(self, message: str, *, variable: str) -> None:
        super().__init__(message, non_retryable=True)
        self.variable = variable
        """The variable's name."""


class LimitError(ThreadsError):
    """Going on would exceed a limit of the server or of the library.

    The message says what to do instead. This error is not retried.
    """

    fields = ("limit",)

    def __init__(self, message: str, *, limit: str) -> None:
        super().__init__(message, non_retryable=True)
        self.limit = limit
        """The name of the limit.

        It is a field of ``Limits``, such as ``history_events`` or ``payload_bytes``, or one of the
        library's own limits: ``threads_per_task``, ``lock_waiters``, ``lease_extensions`` or
        ``pool_members``.
        """


class ItemFailedError(ThreadsError):
    """A fan-out gave up, because more items failed than ``tolerated_failures`` allows.

    ``cause`` is the error of the item that was one too many.
    """

    fields = ("index", "failed")

    def __init__(self, message: str, *, index: int, failed: int) -> None:
        super().__init__(message)
        self.index = index
        """The position of that item in the fan-out's input, counted from 0."""
        self.failed = failed
        """How many items had failed when the fan-out gave up."""


class FanOutError(ThreadsError):
    """A fan-out cannot go on, for a reason that is not the failure of an item.

    For example, ``combine`` has raised, ``on_failed`` has failed, or a ``@per_batch`` function has
    returned a list of the wrong length.
    """


class ChannelClosedError(ThreadsError):
    """The code sent on a closed channel, or received from one that is closed and empty."""


class WouldBlockError(ThreadsError):
    """``send_nowait``, ``receive_nowait`` or ``select_nowait`` would have had to wait."""


class LockError(ThreadsError):
    """An operation on a lock, a pool or a rate limit was refused, or could not be done.

    For example, an activity asked for a lock that its workflow holds, or a caller disagrees with
    the others about a semaphore's permits. This is also the base class of ``LockTimeoutError``,
    ``DeadlockError`` and ``LockLostError``.
    """

    fields: ClassVar[tuple[str, ...]] = ("resource",)

    def __init__(self, message: str, *, resource: str, non_retryable: bool = False) -> None:
        super().__init__(message, non_retryable=non_retryable)
        self.resource = resource
        """The name of the resource, semaphore or rate limit.

        For a pool, it is the pool's name until a member has been granted. So ``LockTimeoutError``
        names the pool, and ``LockLostError`` names the member.
        """


class LockTimeoutError(LockError):
    """``wait_timeout`` passed before the lock was granted. The request has been withdrawn."""


class DeadlockError(LockError):
    """This request and others were waiting for one another, so this one has been withdrawn.

    The caller still holds its leases. The other requests go on once it has released them.
    """

    fields = ("resource", "cycle")

    def __init__(
        self, message: str, *, resource: str, cycle: Sequence[str], non_retryable: bool = False
    ) -> None:
        super().__init__(message, resource=resource, non_retryable=non_retryable)
        self.cycle = list(cycle)
        """A sentence for each request in the deadlock, beginning with this request."""


class LockLostError(LockError):
    """A lease ended while its holder still relied on it.

    For example, the lease reached its deadline, or an operator released it. Another caller may hold
    the lock by the time this is raised.
    """

    fields = ("resource", "token")

    def __init__(
        self, message: str, *, resource: str, token: int, non_retryable: bool = False
    ) -> None:
        super().__init__(message, resource=resource, non_retryable=non_retryable)
        self.token = token
        """The fencing token of the lease that was lost."""
