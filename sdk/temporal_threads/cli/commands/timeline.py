"""``temporal-threads timeline``: draw workflows or a lock on a time axis, as one HTML page."""

from pathlib import Path
from typing import Annotated

import typer

from temporal_threads.cli import lock_options, options, output
from temporal_threads.cli.connection import Connection
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.lock_session import find_past
from temporal_threads.cli.observe_options import (
    MaxWorkflows,
    ReplaySources,
    RunId,
    Timeout,
    find_run,
    querier_for,
)
from temporal_threads.cli.process.signals import run_until_signal
from temporal_threads.locks.protocol import Address
from temporal_threads.observe.collect.lock_timeline import timeline_of
from temporal_threads.observe.collect.timeline import gather_timeline
from temporal_threads.observe.lanes import Timeline
from temporal_threads.observe.render.page import render_page


@options.connects(lock_task_queue=None, host_locks=None)
def timeline(
    connection: Connection,
    workflow_ids: Annotated[
        list[str] | None, typer.Argument(metavar="[WORKFLOW_ID]...", help="The workflows to draw.")
    ] = None,
    file: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The HTML file to write.")
    ] = Path("timeline.html"),
    pool: Annotated[
        tuple[str, str] | None, typer.Option(metavar="NAMESPACE POOL", help="Draw this pool.")
    ] = None,
    lock: Annotated[
        tuple[str, str] | None,
        typer.Option(
            metavar="NAMESPACE RESOURCE", help="Draw the mutex of this name, or else the semaphore."
        ),
    ] = None,
    semaphore: Annotated[
        tuple[str, str] | None, typer.Option(metavar="NAMESPACE NAME", help="Draw this semaphore.")
    ] = None,
    since: lock_options.Since = None,
    until: lock_options.Until = None,
    run_id: RunId = None,
    replay: ReplaySources = None,
    max_workflows: MaxWorkflows = 100,
    timeout: Timeout = 10,
) -> None:
    """Draw workflows, or the use of a lock, on a time axis.

    The result is one HTML page. Give either workflow IDs, to see their threads, activities and
    locks, or one of --pool, --lock and --semaphore. Only those three take --since and --until.
    """
    if sum(map(bool, (workflow_ids, pool, lock, semaphore))) != 1:
        raise UsageError("give workflow IDs, or one of --pool, --lock and --semaphore")
    if workflow_ids and (since is not None or until is not None):
        raise UsageError("--since and --until go with --pool, --lock or --semaphore")
    if run_id and len(workflow_ids or ()) != 1:
        raise UsageError("--run-id goes with one workflow ID")
    if replay and not workflow_ids:
        raise UsageError("--replay goes with workflow IDs: a lock is drawn from its history alone")
    new_querier, window = querier_for(replay, timeout), lock_options.parse_window(since, until)
    locks = [Address("pool", *pool)] if pool else [Address("mutex", *lock)] if lock else []
    if names := lock or semaphore:
        locks.append(Address("semaphore", *names))

    async def gather() -> Timeline:
        if not workflow_ids:
            return timeline_of(await find_past(connection, locks, window), trim=since is None)
        async with connection.open() as session:
            runs = [
                await find_run(session.client, id, run_id) for id in dict.fromkeys(workflow_ids)
            ]
            querier = new_querier(session.client)
            return await gather_timeline(querier, runs, max_workflows=max_workflows)

    async def write_page() -> None:
        found = await gather()
        try:
            file.write_text(render_page(found), encoding="utf-8")
        except OSError as error:
            raise CommandError(f"cannot write {file}: {error.strerror}") from error
        for note in found.notes:
            output.note(note, "yellow")
        output.answer(str(file))

    raise typer.Exit(run_until_signal(write_page()))
