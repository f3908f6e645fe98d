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
from temporal_threads.fanout.progress import Progress, fan_out_progress

_SECONDS_BETWEEN_LOOKS = 0.5
# A look asks the server about every descendant, so a wide tree is looked at less often.
_REST_PER_SECOND_OF_LOOKING = 4


@contextlib.asynccontextmanager
async def showing_progress(client: Client, workflow_id: str) -> AsyncIterator[None]:
    """Keep the bars at the foot of stderr during the block, if that is a terminal."""
    console = output.stderr()
    if not console.is_interactive:
        yield
        return
    watching = asyncio.create_task(_watch(client, workflow_id, console))
    try:
        yield
    finally:
        watching.cancel()
        await asyncio.wait([watching])


async def _watch(client: Client, workflow_id: str, console: Console) -> NoReturn:
    bars = Bars(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[figures]}", markup=False),
        console=console,
        transient=True,
        # Printing through the bars' console would take piped output away from its pipe.
        redirect_stdout=sys.stdout.isatty(),
    )
    shown: dict[str, TaskID] = {}
    clock = asyncio.get_running_loop().time
    try:
        while True:
            began = clock()
            with contextlib.suppress(RPCError, WorkflowQueryFailedError):
                _show(bars, shown, await fan_out_progress(client, workflow_id))
            rest = (clock() - began) * _REST_PER_SECOND_OF_LOOKING
            await asyncio.sleep(max(rest, _SECONDS_BETWEEN_LOOKS))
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
    done = f"{progress.done:,}" + ("" if progress.total is None else f"/{progress.total:,}")
    failed = f"  {progress.failed:,} failed" if progress.failed else ""
    rate = f"{progress.rate:,.0f}" if progress.rate >= 10 else f"{progress.rate:.2g}"
    return f"{done}{failed}  {rate}/s"
