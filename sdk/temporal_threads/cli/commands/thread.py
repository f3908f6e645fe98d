"""``temporal-threads thread``: pause, resume or cancel one thread, or rescue one that failed."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, NoReturn

import typer

from temporal_threads import CommandOutcome, ThreadCommandError, ThreadControl
from temporal_threads.cli import options, output
from temporal_threads.cli.connection import Connection
from temporal_threads.cli.errors import UsageError, command_error
from temporal_threads.cli.observe_options import Timeout
from temporal_threads.cli.process.signals import run_until_signal
from temporal_threads.control.messages import is_path

_HELP = """Steer one thread of a running workflow.

These commands need a worker on the workflow's task queue. A command that is refused says why,
changes nothing, and exits with 1. The exit status 75 means that the command was not confirmed and
may still take effect, so look at `tree` before you repeat it.

With --json, the output is one line with the thread's `path`, `name` and `status`.
"""

app = typer.Typer(help=_HELP, rich_markup_mode=None)

_Send = Callable[[ThreadControl, str], Awaitable[CommandOutcome]]
_WorkflowId = Annotated[
    str, typer.Argument(metavar="WORKFLOW_ID", help="The workflow that has the thread.")
]
_Path = Annotated[
    str, typer.Argument(metavar="PATH", help="The thread's path as `tree` shows it, such as 0.2.1.")
]
_RunId = Annotated[
    str | None,
    typer.Option(
        "--run-id",
        metavar="ID",
        help="Refuse the command if this run has closed. Default: the latest run.",
    ),
]


def _add_command(name: str, send: _Send, done: str, help: str) -> None:
    @app.command(name, help=help)
    @options.connects(lock_task_queue=None, host_locks=None)
    def command(
        connection: Connection,
        workflow_id: _WorkflowId,
        path: _Path,
        run_id: _RunId = None,
        as_json: options.Json = False,
        timeout: Timeout = 10,
    ) -> None:
        _run(connection, workflow_id, path, run_id, as_json, timeout, send, done)


_add_command("pause", ThreadControl.pause, "Paused", "Pause a thread and its descendants.")
_add_command("resume", ThreadControl.resume, "Resumed", "End a thread's pause.")
_add_command("cancel", ThreadControl.cancel, "Sent a cancel to", "Cancel a thread.")
_add_command("fail", ThreadControl.fail, "Gave up on", "Let a thread that awaits rescue fail.")


@app.command()
@options.connects(lock_task_queue=None, host_locks=None)
def retry(
    connection: Connection,
    workflow_id: _WorkflowId,
    path: _Path,
    from_start: Annotated[
        bool,
        typer.Option(
            "--from-start",
            help="Use the arguments that the thread was spawned with, not those of its last "
            "continue-as-new.",
        ),
    ] = False,
    run_id: _RunId = None,
    as_json: options.Json = False,
    timeout: Timeout = 10,
) -> None:
    """Run a thread that awaits rescue again."""
    send = partial(ThreadControl.retry, from_start=from_start)
    _run(connection, workflow_id, path, run_id, as_json, timeout, send, "Retried")


@app.command()
@options.connects(lock_task_queue=None, host_locks=None)
def skip(
    connection: Connection,
    workflow_id: _WorkflowId,
    path: _Path,
    result: Annotated[
        str,
        typer.Option(
            metavar="JSON",
            help="The thread's result, of the type that its function returns. A string needs its "
            "double quotes.",
        ),
    ] = "null",
    run_id: _RunId = None,
    as_json: options.Json = False,
    timeout: Timeout = 10,
) -> None:
    """Complete a thread that awaits rescue, with your result."""
    try:
        value = json.loads(result)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"""--result is not JSON ({error}): a string needs its quotes, as in '"text"'"""
        ) from None

    def send(control: ThreadControl, path: str) -> Awaitable[CommandOutcome]:
        return control.skip(path, value)

    _run(connection, workflow_id, path, run_id, as_json, timeout, send, "Skipped")


def _run(
    connection: Connection,
    workflow_id: str,
    path: str,
    run_id: str | None,
    as_json: bool,
    timeout: float,
    send: _Send,
    done: str,
) -> NoReturn:
    if not is_path(path):
        raise UsageError(f"a thread's path is such as 0.2.1, not {path}")

    async def command() -> None:
        async with connection.open() as session:
            control = ThreadControl(session.client, workflow_id, run_id=run_id, timeout=timeout)
            try:
                outcome = await send(control, path)
            except ThreadCommandError as error:
                raise command_error(error) from None
        if as_json:
            output.answer_json(
                {"path": path, "name": outcome.thread.name, "status": outcome.status}
            )
        else:
            who = str(outcome.thread).replace("\n", "\\n")
            output.answer(f"{done} {who}. Its status: {outcome.status.replace('_', ' ')}")

    raise typer.Exit(run_until_signal(command()))
