"""Catching the exception that failed a workflow task, which temporalio only logs.

The loggers' names and messages are undocumented. tests/testing/test_harness.py pins them.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

Matcher = Callable[[Mapping[str, str]], bool]
"""Gets a run's ``run_id`` and ``task_queue``."""

# What workflow code raised. It is logged on another thread, with the run's details.
_CODE = logging.getLogger("temporalio.worker._workflow_instance")
# What went wrong round it, such as an unknown type. It is logged in the worker's context.
_WORKER = logging.getLogger("temporalio.worker._workflow")

_OWNER: ContextVar[object] = ContextVar("temporal_threads_worker_owner", default=None)


def muted() -> bool:
    """Whether logging is set so that no listener would hear what workflow code raised."""
    return not _CODE.isEnabledFor(logging.WARNING)


@contextmanager
def owned_by(owner: object) -> Iterator[None]:
    """Mark the workers and replayers that start running in this block."""
    token = _OWNER.set(owner)
    try:
        yield
    finally:
        _OWNER.reset(token)


@contextmanager
def listening(
    owner: object, matches: Matcher, hear: Callable[[BaseException], None], *, mute: bool = False
) -> Iterator[None]:
    """Call ``hear``, on any thread, with each failure. With ``mute`` it is not logged as well."""

    def listen(record: logging.LogRecord) -> bool:
        error, message = record.exc_info and record.exc_info[1], str(record.msg)
        if message.startswith("Failed activation"):
            ours = matches(vars(record)["temporal_workflow"])
        else:
            ours = message.startswith("Failed handling activation") and _OWNER.get() is owner
        if not (ours and error):
            return True
        hear(error)
        return not mute

    for logger in (_CODE, _WORKER):
        logger.addFilter(listen)
    try:
        yield
    finally:
        for logger in (_CODE, _WORKER):
            logger.removeFilter(listen)
