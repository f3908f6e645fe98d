"""The errors that end a command, and how other exceptions become them."""

import os
import traceback
from pathlib import Path

from temporalio.exceptions import ApplicationError, FailureError

from temporal_threads.compat import error_texts
from temporal_threads.errors import ThreadCommandError

_UNCONFIRMED_STATUS = 75


class CommandError(Exception):
    """An error that ends the command with a one-line message and the exit status ``status``.

    If the user's own code is at fault, ``traceback`` is printed before the message.
    """

    def __init__(self, message: str, *, traceback: str = "", status: int = 1) -> None:
        super().__init__(message)
        self.traceback = traceback
        self.status = status


class UsageError(CommandError):
    """The command line is wrong. The exit status is 2."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=2)


def require_utf8(argument: object) -> None:
    """Refuse a string with bytes that are not UTF-8, which Python holds as lone surrogates."""
    if isinstance(argument, str) and argument.encode(errors="ignore").decode() != argument:
        spelled = os.fsencode(argument).decode(errors="backslashreplace")
        raise UsageError(
            f"'{spelled}' is not valid UTF-8: check the encoding of where it came from"
        )


def command_error(error: ThreadCommandError) -> CommandError:
    """Wrap the error of an operator's command. An unconfirmed one has its own exit status."""
    status = _UNCONFIRMED_STATUS if error.reason == "unconfirmed" else 1
    return CommandError(str(error), status=status)


def local_error(what: str, error: BaseException) -> CommandError:
    """Wrap an exception that the user's code raised in this process, without the CLI's frames."""
    report = traceback.TracebackException.from_exception(error)
    loaders = ("<frozen importlib", str(Path(__file__).parent))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(loaders)]
    return CommandError(f"{what}: {_headline(error)}", traceback="".join(report.format()))


def remote_error(what: str, error: BaseException) -> CommandError:
    """Wrap a Temporal failure under the name of its root cause, with each traceback that it has."""
    chain = [error]
    while chain[0].__cause__ is not None:
        chain.insert(0, chain[0].__cause__)
    tracebacks = [
        f"Traceback (most recent call last):\n{stack.rstrip()}\n{_headline(link)}"
        for link in chain
        if isinstance(link, FailureError) and link.failure and (stack := link.failure.stack_trace)
    ]
    text = "\n\nwhich caused:\n\n".join(map(error_texts.without_blank_lines, tracebacks))
    return CommandError(f"{what}: {_headline(chain[0])}", traceback=text)


def _headline(error: BaseException) -> str:
    kind = error.type if isinstance(error, ApplicationError) else None
    message = error.message if isinstance(error, FailureError) else str(error)
    return f"{kind or type(error).__name__}: {message}"
