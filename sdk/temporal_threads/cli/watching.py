"""``--watch``: reading something again and again, and showing it as it changes."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Generic, TypeVar

from rich.console import Console
from rich.live import Live
from rich.text import Text
from temporalio.service import RPCError

from temporal_threads.cli import output
from temporal_threads.client.lookup import refuses_credentials
from temporal_threads.errors import LockError

Found = TypeVar("Found")

_MIN_PAUSE_SECONDS = 1.0
# A reading makes a call for each waiter, so the pause grows with the time that it took.
_PAUSE_PER_READING_SECOND = 2
_MAX_PAUSE_SECONDS = 30.0


@dataclass(frozen=True)
class View(Generic[Found]):
    """What a command reads, and the two ways to print it. Equal readings mean no change."""

    read: Callable[[], Awaitable[Found]]
    text: Callable[[Found], str]
    json: Callable[[Found], object]

    async def show(self, *, as_json: bool, watch: bool) -> None:
        """Print one reading, or with ``watch`` go on until cancelled or nobody reads the output."""
        if not watch:
            self._print(await self.read(), as_json)
            return
        with ExitStack() as stack:
            console, live = Console(file=sys.__stdout__), None
            if console.is_interactive and not as_json:
                live = stack.enter_context(Live(console=console, screen=True, auto_refresh=False))
            try:
                await self._watch(live, as_json)
            except BrokenPipeError:
                # Python would otherwise report the same error when it flushes stdout at exit.
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def _print(self, found: Found, as_json: bool) -> None:
        if as_json:
            output.answer_json(self.json(found))
        else:
            output.answer(self.text(found))

    async def _watch(self, live: Live | None, as_json: bool) -> None:
        clock = asyncio.get_running_loop().time
        latest: Found | None = None
        read_at = trouble = ""
        while True:
            began, before, earlier_trouble = clock(), latest, trouble
            try:
                latest, trouble = await self.read(), ""
                read_at = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC"
            except RPCError as error:
                if latest is None and refuses_credentials(error):
                    raise
                trouble = f"Trying again, as the call to the server failed: {error.message}"
            except LockError as error:
                if latest is None:
                    raise
                trouble = f"Trying again: {error.message}"
            if live is not None:
                heading = f"{read_at}  {trouble or 'Ctrl-C ends this.'}".strip()
                _draw(live, heading, "" if latest is None else self.text(latest))
            elif bool(trouble) != bool(earlier_trouble):
                output.note(trouble or "The server answers again")
            if live is None and latest is not None and latest != before:
                if not as_json:
                    output.answer(f"--- {read_at}")
                self._print(latest, as_json)
            pause = 0 if trouble else (clock() - began) * _PAUSE_PER_READING_SECOND
            await asyncio.sleep(min(max(pause, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS))


def _draw(live: Live, heading: str, body: str) -> None:
    """Fill the terminal, and say so if that cuts off any lines."""
    lines, height = [heading, "", *body.split("\n")], live.console.height
    if len(lines) > height:
        lines[height - 1 :] = [f"({len(lines) - height + 1:,} more lines do not fit)"]
    text = Text(output.printable("\n".join(lines)), no_wrap=True, overflow="ellipsis")
    live.update(text, refresh=True)
