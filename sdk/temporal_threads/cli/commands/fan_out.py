"""``temporal-threads fan-out``: show, pause, resume or resize the fan-outs of a workflow."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated, NoReturn

import typer

from temporal_threads import FanOutControl, Progress, ThreadCommandError
from temporal_threads.cli import options, output
from temporal_threads.cli.connection import Connection
from temporal_threads.cli.errors import UsageError, command_error, require_utf8
from temporal_threads.cli.fan_out_text import outcome_text, status_text
from temporal_threads.cli.lock_text import one_line
from temporal_threads.cli.observe_options import Timeout
from temporal_threads.cli.process.signals import run_until_signal

_HELP = """Watch or steer the fan-outs of a running workflow.

Each command acts on every fan-out that is running in the workflow or in its descendants, unless
you choose with --name. A fan-out that starts later is not affected.

These commands need a worker on the workflow's task queue, and are safe to repeat. A change that is
refused changes nothing, and exits with 1. The exit status 75 means that the change was not
confirmed, and may still take effect.

With --json, the output is one line: a list with the fields of each fan-out's `Progress`.
"""

app = typer.Typer(help=_HELP, rich_markup_mode=None)

_WorkflowId = Annotated[
    str,
    typer.Argument(
        metavar="WORKFLOW_ID",
        help="The ID of your workflow, or of one fan-out as `fan-out status` shows it.",
    ),
]
_Name = Annotated[
    str | None,
    typer.Option("--name", metavar="NAME", help="Act only on the fan-outs of this function."),
]
_Act = Callable[[FanOutControl], Awaitable[list[Progress]]]
_Describe = Callable[[list[Progress]], str]


def _add_command(command_name: str, act: _Act, describe: _Describe, help: str) -> None:
    @app.command(command_name, help=help)
    @options.connects(lock_task_queue=None, host_locks=None)
    def command(
        connection: Connection,
        workflow_id: _WorkflowId,
        name: _Name = None,
        as_json: options.Json = False,
        timeout: Timeout = 10,
    ) -> None:
        _run(connection, workflow_id, name, as_json, timeout, act, describe)


_add_command("status", FanOutControl.status, status_text, "Show how far each fan-out has come.")
_add_command(
    "pause",
    FanOutControl.pause,
    partial(outcome_text, "Paused"),
    "Start no more items, and let the running ones finish.",
)
_add_command(
    "resume",
    FanOutControl.resume,
    partial(outcome_text, "Resumed"),
    "End a pause that `fan-out pause` began.",
)


# Unknown options are passed on as arguments, so that a negative N gets the same answer as 0.
@app.command(context_settings={"ignore_unknown_options": True})
@options.connects(lock_task_queue=None, host_locks=None)
def concurrency(
    connection: Connection,
    workflow_id: _WorkflowId,
    number: Annotated[str, typer.Argument(metavar="N", help="The new concurrency.")],
    name: _Name = None,
    as_json: options.Json = False,
    timeout: Timeout = 10,
) -> None:
    """Set how many activities or threads run at once.

    The number holds for the rest of the fan-out. Lowering it stops nothing that is running. If the
    workflow has fan-outs of several functions, choose one with --name.
    """
    try:
        wanted = int(number)
    except ValueError:
        raise UsageError(f"N is a whole number after the workflow ID, not {number}") from None
    if wanted < 1:
        raise UsageError(f"N must be at least 1, not {wanted}: to start no items, use `pause`")
    act = partial(FanOutControl.set_concurrency, concurrency=wanted)
    describe = partial(outcome_text, "Set the concurrency of")
    _run(connection, workflow_id, name, as_json, timeout, act, describe)


def _run(
    connection: Connection,
    workflow_id: str,
    name: str | None,
    as_json: bool,
    timeout: float,
    act: _Act,
    describe: _Describe,
) -> NoReturn:
    require_utf8(name)

    async def command() -> None:
        async with connection.open() as session:
            control = FanOutControl(session.client, workflow_id, name=name, timeout=timeout)
            try:
                fan_outs = await act(control)
            except ThreadCommandError as error:
                raise command_error(error) from None
        if as_json:
            output.answer_json(
                [asdict(each) | {"done": each.done, "paused": each.paused} for each in fan_outs]
            )
        elif fan_outs:
            output.answer(describe(fan_outs))
        else:
            which = "" if name is None else f" of {name}"
            output.answer(one_line(f"Workflow {workflow_id} is running no fan-out{which}"))

    raise typer.Exit(run_until_signal(command()))
