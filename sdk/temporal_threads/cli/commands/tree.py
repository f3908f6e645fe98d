"""``temporal-threads tree``: show what each thread of a workflow is doing."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from temporal_threads.cli import options, output, tree_report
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
from temporal_threads.client.lookup import is_running
from temporal_threads.control.messages import is_path
from temporal_threads.observe.collect.queries import NoAnswerError
from temporal_threads.observe.collect.tree import ThreadTree, UnknownThreadError, thread_tree

_MIN_POLL_SECONDS = 1.0
# Querying a large tree keeps its worker busy, so the pause grows with the time that a query took.
_PAUSE_PER_QUERY_SECOND = 4


@options.connects(lock_task_queue=None, host_locks=None)
def tree(
    connection: Connection,
    workflow_id: Annotated[
        str, typer.Argument(metavar="WORKFLOW_ID", help="The workflow to show.")
    ],
    run_id: RunId = None,
    thread: Annotated[
        str, typer.Option(metavar="PATH", help="Start from this thread, such as 0.2.1.")
    ] = "",
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep showing changes until the workflow closes.")
    ] = False,
    as_json: options.Json = False,
    replay: ReplaySources = None,
    max_workflows: MaxWorkflows = 100,
    timeout: Timeout = 10,
) -> None:
    """Show a workflow's threads, and what each waits for.

    The command asks a worker on the workflow's task queue, unless you give --replay. With --json,
    each tree is one line.
    """
    if thread and not is_path(thread):
        raise UsageError(f"--thread takes a path such as 0.2.1, not {thread}")
    new_querier = querier_for(replay, timeout)

    async def show() -> None:
        async with connection.open() as session:

            async def fetch() -> ThreadTree:
                run = await find_run(session.client, workflow_id, run_id)
                querier = new_querier(session.client)
                try:
                    return await thread_tree(querier, run, path=thread, max_workflows=max_workflows)
                except UnknownThreadError as error:
                    raise CommandError(str(error)) from None
                except NoAnswerError as error:
                    # --watch keeps trying for an open run, because a worker may still start. A
                    # closed run has nothing to watch.
                    if watch and is_running(run):
                        raise
                    raise CommandError(str(error)) from None

            if watch:
                await _watch(fetch, as_json)
            else:
                _print(await fetch(), as_json)

    raise typer.Exit(run_until_signal(show()))


def _print(found: ThreadTree, as_json: bool) -> None:
    if as_json:
        output.answer_json(tree_report.as_json(found))
    else:
        Console(soft_wrap=True).print(tree_report.as_text(found, time.time()))


async def _watch(fetch: Callable[[], Awaitable[ThreadTree]], as_json: bool) -> None:
    """Show the tree until its run closes.

    On a terminal the tree is redrawn in place. Elsewhere it is printed whenever it has changed.
    """
    console = Console()
    redraw = console.is_interactive and not as_json
    live = Live(Text(), console=console, auto_refresh=False, transient=True)
    last_shown: object = None
    try:
        while True:
            began = time.monotonic()
            try:
                found = await fetch()
            except NoAnswerError as error:
                if last_shown != str(error):
                    output.note(str(error), "yellow")
                last_shown, pause = str(error), 0.0
            else:
                if not is_running(found.run):
                    break
                if redraw:
                    live.update(tree_report.as_text(found, time.time()))
                    live.start()
                    live.refresh()
                elif found.root != last_shown:
                    _print(found, as_json)
                last_shown, pause = found.root, (time.monotonic() - began) * _PAUSE_PER_QUERY_SECOND
            await asyncio.sleep(max(pause, _MIN_POLL_SECONDS))
    finally:
        live.stop()
    _print(found, as_json)
