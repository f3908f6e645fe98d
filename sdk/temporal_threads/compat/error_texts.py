"""Errors of temporalio, its native core and the server that only their text identifies.

tests/compat/test_error_texts.py pins the facts that need no server. The docstring of each other
function names the test that pins it.
"""

import json
import re
from contextlib import suppress

from temporalio.api.failure.v1 import Failure
from temporalio.client import WorkflowQueryFailedError
from temporalio.service import RPCError
from temporalio.workflow import NondeterminismError

# The core reports an error as a dump of nested Rust structures, with the readable part in a field.
_CORE_MESSAGE = re.compile(r'message: ("(?:[^"\\]|\\.)*")')
_NONDETERMINISM_PREFIX = re.compile(r"^\[TMPRL1100\] Nondeterminism error: ")


def connection_failure_reason(error: Exception) -> str:
    """Return the operating system's words, such as "Connection refused", from a failed connect.

    tests/cli/test_connection.py pins this.
    """
    return _core_message(error) or str(error)


def replay_mismatch_reason(error: BaseException) -> str | None:
    """Return the core's reason for rejecting a replay, or None if workflow code raised ``error``.

    tests/cli/test_replay.py pins this.
    """
    message = _core_message(error)
    from_core = message is not None and type(error) is RuntimeError
    if not from_core and not isinstance(error, NondeterminismError):
        return None
    return _NONDETERMINISM_PREFIX.sub("", str(error) if message is None else message)


def _core_message(error: BaseException) -> str | None:
    found = _CORE_MESSAGE.search(str(error))
    if found is None:
        return None
    # Rust escapes a string almost as JSON does. Where the two differ, the escapes stay in.
    with suppress(ValueError):
        return str(json.loads(found[1]))
    return found[1]


def is_deadlock(error: BaseException) -> bool:
    """Return whether ``error`` comes from temporalio's detector of workflows that do not yield."""
    # The second is what the detector throws into the code that it interrupts.
    return "[TMPRL1101]" in str(error) or "_InterruptDeadlockError" in repr(error)


def is_unknown_encoding(error: BaseException | None) -> bool:
    """Return whether ``error``, or one of its causes, says that no converter fits a payload."""
    return error is not None and (
        "Unknown payload encoding" in str(error) or is_unknown_encoding(error.__cause__)
    )


def is_unknown_query(error: WorkflowQueryFailedError, query: str) -> bool:
    """Return whether a workflow has no handler for ``query``. Only that error names the query.

    tests/observe/test_tree.py pins this.
    """
    return query in error.message


def is_unpolled_queue(error: RPCError) -> bool:
    """Return whether the server refused a query because no worker polls the task queue."""
    return "no poller" in error.message


def may_be_unregistered_activity(failure: Failure) -> bool:
    """Return whether ``failure`` is worth decoding for ``compat.says_unregistered``.

    Its type is always readable, but a codec may hide its message. tests/cli/test_run.py pins this.
    """
    return failure.application_failure_info.type == "NotFoundError"


def history_parse_reason(error: Exception) -> str:
    """Return why ``WorkflowHistory.from_json`` refused an event, without the fixed preamble."""
    return str(error).removeprefix("Failed to parse events field: ").rstrip(".")


def without_blank_lines(traceback: str) -> str:
    """Remove the blank line that temporalio leaves after each frame of a failure's stack trace."""
    return traceback.replace("\n\n", "\n")
