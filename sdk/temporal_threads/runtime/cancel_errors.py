"""What the run method gets when the workflow's cancel meets an activity or a child workflow.

Plain temporalio raises ``ActivityError`` or ``ChildWorkflowError`` there, and sagas count on their
``except Exception``. The library promises ``asyncio.CancelledError``. These classes are both.
"""

from __future__ import annotations

import asyncio

from temporalio import exceptions


class CancelledActivityError(exceptions.ActivityError, asyncio.CancelledError):
    """The workflow was cancelled while its run method waited for an activity."""


class CancelledChildError(exceptions.ChildWorkflowError, asyncio.CancelledError):
    """The workflow was cancelled while its run method waited for a child workflow."""


class CancelledOperationError(exceptions.NexusOperationError, asyncio.CancelledError):
    """The workflow was cancelled while its run method waited for a Nexus operation."""


class CancelledBeforeStartError(exceptions.CancelledError, asyncio.CancelledError):
    """The workflow was cancelled while it waited for threads, or for work that had yet to start."""


_FOR_EACH_KIND: dict[type[BaseException], type[asyncio.CancelledError]] = {
    exceptions.ActivityError: CancelledActivityError,
    exceptions.ChildWorkflowError: CancelledChildError,
    exceptions.NexusOperationError: CancelledOperationError,
}


def is_error_of_work(error: BaseException | None) -> bool:
    """Whether ``error`` is how temporalio reports the end of an activity, child or operation."""
    return type(error) in _FOR_EACH_KIND


def as_cancel_and_exception(error: BaseException | None) -> asyncio.CancelledError:
    """Copy the work's ``error``, if it has one, into a class that is also a cancel."""
    if error is None or not is_error_of_work(error):
        return CancelledBeforeStartError("the workflow was cancelled")
    cls = _FOR_EACH_KIND[type(error)]
    both = cls.__new__(cls, *error.args)
    vars(both).update(vars(error))
    both.__cause__ = error.__cause__
    return both
