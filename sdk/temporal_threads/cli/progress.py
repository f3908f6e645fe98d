"""A progress bar for each fan-out of the workflow that ``run`` is waiting for."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from typing import NoReturn

from rich.console import Console
from rich.progress import BarColumn, TaskID, TextColumn
from rich.progress import Progress as Bars
from temporalio.client import Client, WorkflowQueryFailedError
from temporalio.service import RPCError

from temporal_threads.cli import output
from temporal_threads.cli.fan_out_text import done_text, rate_text
from temporal_threads.fanout.progress import Progress, fan_out_progress

_MIN_POLL_SECONDS = 0.5
# A poll asks the server about every descendant, so the pause grows with the time that a poll took.
_PAUSE_PER_QUERY_SECOND = 4
# A fan-out may run thousands of @thread items, and a screen has room for the bars of only a few.
_MAX_ITEMS = 10


@contextlib.asynccontextmanager
async def showing_progress(client: Client, workflow_id: str) -> AsyncIterator[None]:
    """Show the bars at the bottom of stderr during the block, if stderr is a terminal."""
    console = output.stderr()
    if not console.is_interactive:
        yield
        return
    polling = asyncio.create_task(_poll(client, workflow_id, console))
    try:
        yield
    finally:
        polling.cancel()
        await asyncio.wait([polling])


async def _poll(client: Client, workflow_id: str, console: Console) -> NoReturn:
    bars = Bars(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[figures]}", markup=False),
        console=console,
        transient=True,
        # The bars' console writes to stderr, so a stdout that is piped must not go through it.
        redirect_stdout=sys.stdout.isatty(),
    )
    shown: dict[str, TaskID] = {}
    clock = asyncio.get_running_loop().time
    try:
        while True:
            began = clock()
            with contextlib.suppress(RPCError, WorkflowQueryFailedError):
                running = await fan_out_progress(client, workflow_id, max_items=_MAX_ITEMS)
                _show(bars, shown, running)
            pause = (clock() - began) * _PAUSE_PER_QUERY_SECOND
            await asyncio.sleep(max(pause, _MIN_POLL_SECONDS))
    finally:
        if shown:
            bars.stop()


def _show(bars: Bars, shown: dict[str, TaskID], running: list[Progress]) -> None:
    for ended in shown.keys() - {each.workflow_id for each in running}:
        bars.remove_task(shown.pop(ended))
    for each in running:
        if each.workflow_id not in shown:
            shown[each.workflow_id] = bars.add_task(
                output.printable(each.name), total=None, figures=""
            )
        bars.update(
            shown[each.workflow_id], total=each.total, completed=each.done, figures=_figures(each)
        )
    # The terminal is left alone while there is nothing to show.
    if shown:
        bars.start()
    elif bars.live.is_started:
        bars.stop()


def _figures(progress: Progress) -> str:
    failed = f"  {progress.failed:,} failed" if progress.failed else ""
    return f"{done_text(progress)}{failed}  {'paused' if progress.paused else rate_text(progress)}"
