"""``temporal-threads timeline``: draw workflows on a time axis, as one HTML page."""

from pathlib import Path
from typing import Annotated

import typer

from temporal_threads.cli import options, output
from temporal_threads.cli.connection import Connection
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.observe_options import (
    MaxWorkflows,
    ReplaySources,
    RunId,
    Timeout,
    find_run,
    querier_for,
)
from temporal_threads.cli.process.signals import run_until_signal
from temporal_threads.observe.collect.timeline import gather_timeline
from temporal_threads.observe.render.page import render_page


@options.connects(lock_task_queue=None, host_locks=None)
def timeline(
    connection: Connection,
    workflow_ids: Annotated[list[str], typer.Argument(metavar="WORKFLOW_ID...")],
    file: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")
    ] = Path("timeline.html"),
    run_id: RunId = None,
    replay: ReplaySources = None,
    max_workflows: MaxWorkflows = 100,
    timeout: Timeout = 10,
) -> None:
    """Draw threads, activities, lock waits and holds on a time axis."""
    if run_id and len(workflow_ids) > 1:
        raise UsageError("--run-id goes with one workflow ID")
    new_querier = querier_for(replay, timeout)

    async def write_page() -> None:
        async with connection.open() as session:
            runs = [
                await find_run(session.client, id, run_id) for id in dict.fromkeys(workflow_ids)
            ]
            querier = new_querier(session.client)
            found = await gather_timeline(querier, runs, max_workflows=max_workflows)
        try:
            file.write_text(render_page(found), encoding="utf-8")
        except OSError as error:
            raise CommandError(f"cannot write {file}: {error.strerror}") from error
        for note in found.notes:
            output.note(note, "yellow")
        output.answer(str(file))

    raise typer.Exit(run_until_signal(write_page()))
