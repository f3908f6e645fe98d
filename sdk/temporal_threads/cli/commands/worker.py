"""``temporal-threads worker``: serve modules until stopped."""

import asyncio
from typing import Annotated

import typer

from temporal_threads.cli import options, output
from temporal_threads.cli.connection import Connection
from temporal_threads.cli.definitions import Definitions, find_definitions
from temporal_threads.cli.errors import UsageError
from temporal_threads.cli.logs import show_logs
from temporal_threads.cli.modules import load_module
from temporal_threads.cli.process.signals import run_until_signal
from temporal_threads.cli.serving import serving


@options.connects()
def worker(
    connection: Connection,
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE_OR_MODULE", help="The Python files or dotted module names to serve."
        ),
    ] = None,
    task_queue: Annotated[
        str, typer.Option(metavar="NAME", help="The task queue to serve.")
    ] = "temporal-threads",
) -> None:
    """Serve modules, or only locks, until stopped.

    The worker serves every workflow and activity that the modules define or import. With no module,
    it is a lock host and nothing else. Ctrl-C or SIGTERM cancels the running activities, waits for
    them, and exits with 0. A second signal quits at once.
    """
    show_logs(brief=False)
    if not sources:
        if connection.host_locks is False:
            raise UsageError("with --no-host-locks and no module, there is nothing to serve")
        run_until_signal(_serve_locks(connection))
        return
    definitions = find_definitions([load_module(source) for source in sources])
    if not definitions.workflows and not definitions.activities:
        raise UsageError(f"there is no workflow or activity in {', '.join(sources)}")
    run_until_signal(_serve(connection, definitions, task_queue))


async def _serve(connection: Connection, definitions: Definitions, task_queue: str) -> None:
    async with connection.open() as session, serving(session.client, definitions, task_queue):
        output.note(
            f"Serving task queue {task_queue} on {session} "
            f"(workflows: {len(definitions.workflows)}, activities: {len(definitions.activities)})"
        )
        await asyncio.Future()


async def _serve_locks(connection: Connection) -> None:
    async with connection.open() as session, session.plugin.serve_locks(session.client):
        output.note(f"Serving locks on {session}")
        await asyncio.Future()
