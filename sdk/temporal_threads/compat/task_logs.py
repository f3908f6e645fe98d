"""Catching the exception that failed a workflow task, which temporalio only logs.

The names and messages of the loggers are undocumented. tests/testing/test_harness.py and
tests/cli/test_run.py pin them.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

# This logger reports what workflow code raised. It logs on another thread, and attaches the
# details of the run.
_CODE_LOGGER = logging.getLogger("temporalio.worker._workflow_instance")
# This logger reports failures outside workflow code, such as an unknown workflow type. It attaches
# no details, but logs in the worker's context, where _OWNER tells which worker it is.
_WORKER_LOGGER = logging.getLogger("temporalio.worker._workflow")
_FAILED_TASK = re.compile(r"Failed (?:handling )?activation .*run ID (\S+)$")

_OWNER: ContextVar[object] = ContextVar("temporal_threads_worker_owner", default=None)


class LoggedRun(NamedTuple):
    """The run that a logged failure belongs to."""

    run_id: str
    task_queue: str

    @property
    def in_replayer(self) -> bool:
        """Whether a ``Replayer`` is running it. A replayer makes up its own task queue name."""
        return self.task_queue.startswith("replay-")


def muted() -> bool:
    """Return whether the log level is so high that no listener would see what a workflow raised."""
    return not _CODE_LOGGER.isEnabledFor(logging.WARNING)


@contextmanager
def owned_by(owner: object) -> Iterator[None]:
    """Mark the workers and replayers that start running in this block as those of ``owner``."""
    token = _OWNER.set(owner)
    try:
        yield
    finally:
        _OWNER.reset(token)


def listening(
    owner: object,
    matches: Callable[[LoggedRun], bool],
    on_failure: Callable[[BaseException], None],
    *,
    mute: bool = False,
) -> AbstractContextManager[None]:
    """During the block, call ``on_failure`` with the exception of each failed workflow task.

    An exception from workflow code counts if ``matches`` accepts its run. Any other counts if its
    worker is ``owned_by(owner)``. The call may come on any thread. With ``mute``, these failures
    are not also logged.
    """

    def listen(record: logging.LogRecord) -> bool:
        error, message = record.exc_info and record.exc_info[1], str(record.msg)
        if message.startswith("Failed activation"):
            details: Mapping[str, str] = vars(record)["temporal_workflow"]
            ours = matches(LoggedRun(details["run_id"], details["task_queue"]))
        else:
            ours = message.startswith("Failed handling activation") and _OWNER.get() is owner
        if not (ours and error):
            return True
        on_failure(error)
        return not mute

    return filtering(listen)


@contextmanager
def filtering(keep: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    """During the block, add ``keep`` as a filter to the loggers that report failed tasks."""
    for logger in (_CODE_LOGGER, _WORKER_LOGGER):
        logger.addFilter(keep)
    try:
        yield
    finally:
        for logger in (_CODE_LOGGER, _WORKER_LOGGER):
            logger.removeFilter(keep)


def failed_run_id(record: logging.LogRecord) -> str | None:
    """Return the run's ID if ``record`` reports a failed workflow task."""
    found = _FAILED_TASK.match(record.getMessage())
    return found[1] if found else None
