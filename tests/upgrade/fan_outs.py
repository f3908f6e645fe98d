"""Fan-outs that workers of both versions serve. This may use only the release's public names."""

import asyncio
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import Limits, parallel_map, per_item
from tests.upgrade.programs import version

LIMITS = Limits(history_events=512, payload_bytes=100_000)
"""With these, a fan-out hands over after a dozen items, and needs several pages of ``TEXTS``."""
TEXTS = [str(number).ljust(5_000) for number in range(36)]
HELD = (4, 18)
FLAKY, BAD = (1, 2, 4), 3


async def hold(folder: str, number: int) -> None:
    """Make a file that is named after the item, and wait until the test makes the file "go"."""
    Path(folder, str(number)).touch()
    while not Path(folder, "go").exists():
        await asyncio.sleep(0.02)


@per_item
async def fussy(number: int, folder: str) -> str:
    """Say which attempt has succeeded, and on which version."""
    # In the release, ``activity.info().attempt`` starts again from 1 when an item leaves its batch.
    calls = Path(folder, f"calls of {number}")
    attempt = int(calls.read_text()) + 1 if calls.exists() else 1
    calls.write_text(str(attempt))
    if number == BAD or (number in FLAKY and attempt == 1):
        raise ApplicationError(f"attempt {attempt}")
    if number == 5:
        await hold(folder, number)
    return f"{await version()} {attempt}"


@activity.defn
async def store(failures, folder: str) -> None:
    """An ``on_failed`` that would take anything, and so would not notice a wrong argument."""
    Path(folder, "stored").write_text(f"{await version()} {len(failures)}")


@per_item
async def echo(text: str, folder: str) -> str:
    if int(text) in HELD:
        await hold(folder, int(text))
    return text


@workflow.defn
class Echoes:
    @workflow.run
    async def run(self, folder: str) -> bool:
        options = {"batch_size": 1, "concurrency": 2}
        timeout = timedelta(minutes=2)
        found = await parallel_map(echo, TEXTS, folder, start_to_close_timeout=timeout, **options)
        return found == TEXTS


WORKFLOWS = [Echoes]
ACTIVITIES = [fussy.activity, store, echo.activity]
