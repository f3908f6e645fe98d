"""What a thread's exception means, and how it looks the same from either placement."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import Collection, Iterator
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError
from temporalio import workflow
from temporalio.api.failure.v1 import Failure
from temporalio.converter import FailureConverter
from temporalio.exceptions import (
    ApplicationError,
    CancelledError,
    FailureError,
    WorkflowAlreadyStartedError,
    is_cancelled_exception,
)

from temporal_threads import errors
from temporal_threads.errors import FIELDS_KEY, ThreadFailedError, ThreadInfo, ThreadsError
from temporal_threads.runtime.gates import ReplayGate

# A message from another workflow may name an error. These two tables are the only classes that
# such a name can select, and nothing else is ever looked up by it.
_LIBRARY_ERRORS: dict[str, type[ThreadsError]] = {
    cls.__name__: cls
    for cls in (
        errors.ChannelClosedError,
        errors.DeadlockError,
        errors.FanOutError,
        errors.ItemFailedError,
        errors.LimitError,
        errors.LockError,
        errors.LockLostError,
        errors.LockTimeoutError,
        errors.ThreadCommandError,
        errors.ThreadsError,
        errors.VariableScopeError,
        errors.WouldBlockError,
    )
}
_BUILTIN_ERRORS: dict[str, type[Exception]] = {
    cls.__name__: cls
    for cls in vars(builtins).values()
    if isinstance(cls, type)
    and issubclass(cls, Exception)
    and cls.__module__ == "builtins"
    # These cannot be made from a message alone.
    and cls not in (ExceptionGroup, UnicodeDecodeError, UnicodeEncodeError, UnicodeTranslateError)
}


def error_named(name: str, message: str) -> Exception:
    """Make Python's own exception called ``name``, or else an ``ApplicationError`` of that type."""
    if cls := _BUILTIN_ERRORS.get(name):
        return cls(message)
    return ApplicationError(message, type=name)


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def leaves(error: BaseException) -> Iterator[BaseException]:
    """Give the exceptions in a group, however deeply nested, or else ``error`` itself."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from leaves(member)
    else:
        yield error


def find_bug(error: BaseException, failure_types: Collection[str]) -> Exception | None:
    """Give the exception in ``error`` that should fail the workflow task, if there is one.

    Such a *bug* is any exception but a cancel, a continue-as-new, a Temporal failure, or one of
    the workflow's ``failure_exception_types``, whose qualified names are ``failure_types``.
    """
    for leaf in leaves(error):
        if not (
            isinstance(leaf, asyncio.CancelledError | workflow.ContinueAsNewError)
            or workflow.is_failure_exception(leaf)
            or any(qualified_name(cls) in failure_types for cls in type(leaf).__mro__)
        ):
            if isinstance(leaf, Exception):
                return leaf
            # temporalio would drop a BaseException, and leave the workflow waiting.
            wrapped = RuntimeError(f"a thread raised {leaf!r}")
            wrapped.__cause__ = leaf
            return wrapped
    return None


def is_cancel(error: BaseException, *, requested: bool) -> bool:
    """Whether ``error`` is a cancel. Cancelled work counts only if a cancel was ``requested``."""
    if isinstance(error, asyncio.CancelledError | CancelledError):
        return True
    if isinstance(error, ThreadFailedError):
        return requested and all(is_cancel(f, requested=True) for f in error.failures)
    if isinstance(error, BaseExceptionGroup):
        return all(is_cancel(leaf, requested=requested) for leaf in leaves(error))
    return requested and is_cancelled_exception(error)


def ungroup(error: BaseException, thread: ThreadInfo) -> BaseException:
    """Turn what an ``asyncio.TaskGroup`` raised into a single failure."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    failures = [leaf for leaf in leaves(error) if not is_cancelled_exception(leaf)]
    if len(failures) < 2:
        return (failures or list(leaves(error)))[0]
    return ThreadFailedError([thread] * len(failures), [portable(f) for f in failures])


def portable(error: BaseException) -> BaseException:
    """Give ``error`` as it would be after leaving a child workflow, so that placement is hidden."""
    cls = type(error)
    if cls in (TimeoutError, ThreadFailedError) or cls in _LIBRARY_ERRORS.values():
        return error
    if isinstance(error, FailureError) and cls.__module__.startswith("temporalio."):
        return error
    if isinstance(error, ApplicationError):
        plain = ApplicationError(
            error.message,
            *error.details,
            type=error.type or cls.__name__,
            non_retryable=error.non_retryable,
            next_retry_delay=error.next_retry_delay,
            category=error.category,
        )
    else:
        plain = ApplicationError(str(error), type=cls.__name__)
    return _in_place_of(error, plain)


def pack(error: BaseException) -> BaseException:
    """Put a portable error in a form that ``unpack`` can restore after a trip as a Failure."""
    packed: BaseException
    if isinstance(error, ThreadFailedError):
        packed = ThreadFailedError(error.threads, [pack(f) for f in error.failures])
        return packed.with_traceback(error.__traceback__)
    if type(error) is TimeoutError:
        fields = {}
    elif isinstance(error, WorkflowAlreadyStartedError):
        fields = {"workflow_id": error.workflow_id, "workflow_type": error.workflow_type}
    else:
        return error
    name = type(error).__name__
    return _in_place_of(
        error, ApplicationError(str(error) or name, {FIELDS_KEY: fields}, type=name)
    )


def own_fields(error: BaseException) -> dict[str, Any] | None:
    """Give the fields that the library put in a failure's details, if it has any."""
    details = error.details if type(error) is ApplicationError else ()
    fields = details[0].get(FIELDS_KEY) if details and isinstance(details[0], dict) else None
    return fields if isinstance(fields, dict) else None


def unpack(error: BaseException) -> BaseException:
    """Undo ``pack``. An error that does not have the fields of its type is left as it is."""
    fields = own_fields(error)
    if fields is None or not isinstance(error, ApplicationError):
        return error
    try:
        return _restore(error, fields)
    except (AttributeError, LookupError, ParseError, TypeError, ValueError):
        return error


def _restore(error: ApplicationError, fields: dict[str, Any]) -> BaseException:
    restored: BaseException
    if error.type == "ThreadFailedError" and error.cause is not None:
        others = [
            FailureConverter.default.from_failure(
                ParseDict(failure, Failure(), ignore_unknown_fields=True),
                workflow.payload_converter(),
            )
            for failure in fields["other_failures"]
        ]
        return ThreadFailedError(
            [ThreadInfo.at(path, name) for path, name in fields["threads"]],
            [unpack(failure) for failure in (error.cause, *others)],
        )
    if error.type == "TimeoutError":
        restored = TimeoutError(*([] if error.message == error.type else [error.message]))
    elif error.type == "WorkflowAlreadyStartedError":
        restored = WorkflowAlreadyStartedError(fields["workflow_id"], fields["workflow_type"])
    elif cls := _LIBRARY_ERRORS.get(error.type or ""):
        restored = cls(error.message, **{name: fields[name] for name in cls.fields})
        if restored.non_retryable != error.non_retryable and _keeps_retry_flag():
            restored.set_non_retryable(error.non_retryable)
    else:
        return error
    return _in_place_of(error, restored)


def _keeps_retry_flag() -> bool:
    return not workflow.in_workflow() or ReplayGate.THREADS.is_open()


def _in_place_of(old: BaseException, new: BaseException) -> BaseException:
    new.__cause__ = old.__cause__
    return new.with_traceback(old.__traceback__)
