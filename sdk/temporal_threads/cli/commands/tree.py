"""``temporal-threads tree``: what each thread of a workflow is doing."""

import asyncio
import re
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
from temporal_threads.cli.looking import MaxWorkflows, Replay, RunId, Timeout, asker_for, find_run
from temporal_threads.cli.process.signals import run_until_signal
from temporal_threads.client.lookup import is_running
from temporal_threads.observe.collect.asking import NoAnswerError
from temporal_threads.observe.collect.tree import ThreadTree, UnknownThreadError, thread_tree

_SECONDS_BETWEEN_LOOKS = 1.0
# A look at a large tree keeps its worker busy, so it is repeated less often.
_REST_PER_SECOND_OF_LOOKING = 4


@options.connects(lock_task_queue=None)
def tree(
    connection: Connection,
    workflow_id: Annotated[str, typer.Argument(metavar="WORKFLOW_ID")],
    run_id: RunId = None,
    thread: Annotated[
        str, typer.Option(metavar="PATH", help="Start from this thread, such as 0.2.1.")
    ] = "",
    watch: Annotated[bool, typer.Option("--watch", help="Follow it until it closes.")] = False,
    as_json: options.Json = False,
    replay: Replay = None,
    max_workflows: MaxWorkflows = 100,
    timeout: Timeout = 10,
) -> None:
    """Show a workflow's threads, and what each waits on."""
    if thread and not re.fullmatch(r"0(\.[1-9][0-9]*)*", thread):
        raise UsageError(f"--thread takes a path such as 0.2.1, not {thread}")
    new_asker = asker_for(replay, timeout)

    async def job() -> None:
        async with connection.open() as session:

            async def look() -> ThreadTree:
                run = await find_run(session.client, workflow_id, run_id)
                asker = new_asker(session.client)
                try:
                    return await thread_tree(asker, run, path=thread, max_workflows=max_workflows)
                except UnknownThreadError as error:
                    raise CommandError(str(error)) from None
                except NoAnswerError as error:
                    # A worker may yet come for an open run. A closed one has nothing to follow.
                    if watch and is_running(run):
                        raise
                    raise CommandError(str(error)) from None

            if watch:
                await _watch(look, as_json)
            else:
                _print(await look(), as_json)

    raise typer.Exit(run_until_signal(job()))


def _print(found: ThreadTree, as_json: bool) -> None:
    if as_json:
        output.answer_json(tree_report.as_json(found))
    else:
        Console(soft_wrap=True).print(tree_report.as_text(found, time.time()))


async def _watch(look: Callable[[], Awaitable[ThreadTree]], as_json: bool) -> None:
    """On a terminal, redraw. Elsewhere, print each tree that differs from the one before."""
    console = Console()
    redraw = console.is_interactive and not as_json
    live = Live(Text(), console=console, auto_refresh=False, transient=True)
    before: object = None
    try:
        while True:
            began = time.monotonic()
            try:
                found = await look()
            except NoAnswerError as error:
                if before != str(error):
                    output.note(str(error), "yellow")
                before, rest = str(error), 0.0
            else:
                if not is_running(found.run):
                    break
                if redraw:
                    live.update(tree_report.as_text(found, time.time()))
                    live.start()
                    live.refresh()
                elif found.root != before:
                    _print(found, as_json)
                before, rest = found.root, (time.monotonic() - began) * _REST_PER_SECOND_OF_LOOKING
            await asyncio.sleep(max(rest, _SECONDS_BETWEEN_LOOKS))
    finally:
        live.stop()
    _print(found, as_json)
