"""``temporal-threads replay``: check code against recorded histories."""

import contextlib
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Annotated

import typer
from temporalio.client import Client, WorkflowHistory
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.cli import options, output
from temporal_threads.cli.connection import Connection
from temporal_threads.cli.definitions import find_definitions
from temporal_threads.cli.errors import UsageError, local_error
from temporal_threads.cli.history_files import BadHistory, read_history
from temporal_threads.cli.logs import show_logs
from temporal_threads.cli.modules import load_module
from temporal_threads.cli.process.signals import run_until_signal
from temporal_threads.cli.replay_report import ReplayReport, ReplayVerdict
from temporal_threads.client import events
from temporal_threads.client.replay import Divergence, ReplayChecker, has_progress, replayer_options
from temporal_threads.compat import error_texts

_NO_ID = "unknown-workflow-id"
_NO_RUN_ID = "00000000-0000-0000-0000-000000000000"


@options.connects(lock_task_queue=None, host_locks=None)
def replay(
    connection: Connection,
    source: Annotated[str, typer.Argument(metavar="FILE_OR_MODULE", help="The code to check.")],
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="HISTORY.json", help="History files, folders that contain them, or - for stdin."
        ),
    ] = None,
    query: Annotated[
        str | None,
        typer.Option(metavar="QUERY", help="Replay the server's runs that match this list filter."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop after this many of --query's runs.")
    ] = None,
    workflow_id: Annotated[
        str | None,
        typer.Option(
            metavar="ID", help="The workflow ID, for a history file that does not record one."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check code against recorded histories.

    Give either history files, which need no server, or --query. The exit status is 1 if any history
    is `diverged`, `unknown` or `unreadable`, or if nothing was checked.

    With --json, the output is one object with `ok` and `histories`. Each history has its `status`,
    and any `file`, `workflow_id`, `run_id`, `workflow_type`, `event_id`, `event`, `reason` and
    `traceback`.

    \b
    Status of a history:
      ok          The code reproduces every workflow task that completed.
      skipped     No workflow task has completed, or the history is deleted.
      diverged    The code cannot account for an event, which is named.
      unknown     The module has no such workflow type.
      unreadable  The file is not a whole history.
    """
    if bool(files) == (query is not None):
        raise UsageError("name the code, and then either history files or --query")
    if source.endswith(".json"):
        raise UsageError(f"{source} is a history: name the workflow's file or module first")
    if files and limit:
        raise UsageError("--limit goes with --query")
    if workflow_id and not files:
        raise UsageError("--workflow-id goes with history files")
    show_logs(brief=True)
    report = ReplayReport(as_json)

    async def check(workflows: list[type]) -> None:
        if files:
            async with _replaying(await connection.offline(), source, workflows) as replayer:
                await _check_files(replayer, files, workflow_id, report)
            return
        async with connection.open() as session:
            output.note(f"Reading histories from {session}")
            async with _replaying(session.client, source, workflows) as replayer:
                await _check_query(replayer, session.client, query or "", limit, report)

    with contextlib.redirect_stdout(sys.stderr):
        workflows = find_definitions([load_module(source)]).workflows
        if interrupted := run_until_signal(check(workflows)):
            raise typer.Exit(interrupted)
    report.finish()


@contextlib.asynccontextmanager
async def _replaying(
    client: Client, source: str, workflows: list[type]
) -> AsyncIterator[ReplayChecker]:
    async with contextlib.AsyncExitStack() as stack:
        try:
            opening = ReplayChecker.open(**replayer_options(client, {"workflows": workflows}))
            replayer = await stack.enter_async_context(opening)
        except (RuntimeError, ValueError, TypeError) as error:
            raise local_error(f"cannot replay {source}", error.__cause__ or error) from error
        yield replayer


async def _check_files(
    replayer: ReplayChecker, files: list[str], workflow_id: str | None, report: ReplayReport
) -> None:
    for file in _with_folders_expanded(files):
        try:
            history = read_history(file, workflow_id)
        except BadHistory as error:
            report.add(file, {"file": file, "status": "unreadable", "reason": str(error)})
        else:
            report.add(file, {"file": file, **await _verdict(replayer, history, history.run_id)})


def _with_folders_expanded(files: list[str]) -> Iterator[str]:
    for file in files:
        if not Path(file).is_dir():
            yield file
        elif inside := sorted(Path(file).rglob("*.json")):
            yield from map(str, inside)
        else:
            raise UsageError(f"there is no .json file in {file}")


async def _check_query(
    replayer: ReplayChecker, client: Client, query: str, limit: int | None, report: ReplayReport
) -> None:
    async for run in client.list_workflows(query, limit=limit):
        try:
            history = await client.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            verdict = _identify(run.id, run.run_id, run.workflow_type)
            verdict |= {"status": "skipped", "reason": "its history has been deleted"}
        else:
            verdict = await _verdict(replayer, history, run.run_id)
        report.add(f"{run.id} (run {run.run_id})", verdict)


def _identify(workflow_id: str, run_id: str, workflow_type: str) -> ReplayVerdict:
    return {
        "workflow_id": workflow_id or None,
        "run_id": run_id or None,
        "workflow_type": workflow_type,
    }


async def _verdict(replayer: ReplayChecker, history: WorkflowHistory, run_id: str) -> ReplayVerdict:
    kind = events.workflow_type(history)
    run = _identify(history.workflow_id, run_id, kind)
    if not replayer.knows(kind):
        return {**run, "status": "unknown", "reason": f"the code has no workflow type {kind!r}"}
    if not has_progress(history):
        return {**run, "status": "skipped", "reason": "no workflow task has completed"}
    named = WorkflowHistory(history.workflow_id or _NO_ID, history.events)
    # The replayer needs a run ID, and old servers and hand-made histories record none.
    start = named.events[0].workflow_execution_started_event_attributes
    start.original_execution_run_id = start.original_execution_run_id or _NO_RUN_ID
    found = await replayer.divergence(named)
    if found is None:
        return {**run, "status": "ok"}
    verdict: ReplayVerdict = {
        **run,
        "status": "diverged",
        "event_id": found.event.event_id,
        "event": events.describe(found.event),
        "reason": found.reason + _hint(found),
    }
    if found.error is not None and not error_texts.is_unknown_encoding(found.error):
        verdict["traceback"] = local_error("", found.error).traceback
    return verdict


def _hint(found: Divergence) -> str:
    """Suggest an option if leaving it out, and not the code, may have caused the divergence."""
    if error_texts.is_unknown_encoding(found.error):
        return " (pass --client for the converter or codec that wrote it)"
    if found.history.workflow_id == _NO_ID:
        return " (the file has no workflow ID: if the code uses it, pass --workflow-id)"
    if found.history.run_id == _NO_RUN_ID:
        return " (the file has no run ID, so code that uses it, or random numbers, may differ)"
    return ""
