"""How a command fails."""

import traceback
from pathlib import Path

from temporalio.exceptions import ApplicationError, FailureError


class CommandError(Exception):
    """Ends the command with one line, after the traceback if the user's own code is at fault."""

    def __init__(self, message: str, *, traceback: str = "", status: int = 1) -> None:
        super().__init__(message)
        self.traceback = traceback
        self.status = status


class UsageError(CommandError):
    """The command was typed wrongly."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=2)


def local_error(what: str, error: BaseException) -> CommandError:
    """Report an exception that the user's code raised in this process."""
    report = traceback.TracebackException.from_exception(error)
    machinery = ("<frozen importlib", str(Path(__file__).parent))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(machinery)]
    return CommandError(f"{what}: {_headline(error)}", traceback="".join(report.format()))


def remote_error(what: str, error: BaseException) -> CommandError:
    """Report a Temporal failure by its root cause, with each traceback that it carries."""
    chain = [error]
    while chain[0].__cause__ is not None:
        chain.insert(0, chain[0].__cause__)
    tracebacks = [
        f"Traceback (most recent call last):\n{stack.rstrip()}\n{_headline(link)}"
        for link in chain
        if isinstance(link, FailureError) and link.failure and (stack := link.failure.stack_trace)
    ]
    # temporalio leaves a blank line after each frame.
    text = "\n\nwhich caused:\n\n".join(each.replace("\n\n", "\n") for each in tracebacks)
    return CommandError(f"{what}: {_headline(chain[0])}", traceback=text)


def _headline(error: BaseException) -> str:
    kind = error.type if isinstance(error, ApplicationError) else None
    message = error.message if isinstance(error, FailureError) else str(error)
    return f"{kind or type(error).__name__}: {message}"
