"""The progress query, and the bar that ``run`` draws from it."""

import asyncio
import os
import sys
import uuid
from asyncio.subprocess import PIPE
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from temporal_threads import (
    FanOutControl,
    Page,
    fan_out_progress,
    for_each,
    paged,
    per_item,
    spawn,
    thread,
)
from tests.fanout.support import QUICKLY
from tests.support import until, where

RELEASE: list[asyncio.Event] = []


@activity.defn
async def step(n: int) -> None:
    if n == 1:
        raise ApplicationError("no", non_retryable=True)
    if n == 3:
        await RELEASE[0].wait()


@activity.defn
async def stalling(cursor: int | None, limit: int) -> Page[int, int]:
    if cursor is None:
        return Page([0, 1, 2], 3)
    await RELEASE[0].wait()
    return Page([3])


@thread
async def job(source: str) -> None:
    items = range(4) if source == "list" else paged(stalling, total=9 if source == "told" else None)
    await for_each(step, items, tolerated_failures=1, **QUICKLY)


@thread
async def nested(placement: str, source: str) -> None:
    await spawn(job, source, placement=where(placement))


@pytest.mark.parametrize(
    ("placement", "source", "total"),
    [("task", "list", 4), ("child", "paged", None), ("child", "told", 9)],
)
async def test_a_client_sees_counts_rate_and_any_total(runner, placement, source, total):
    async def three_done():
        return [each for each in await fan_out_progress(runner.client, handle.id) if each.done == 3]

    RELEASE[:] = [asyncio.Event()]
    async with runner.running(nested, placement, source, activities=[step, stalling]) as handle:
        (seen,) = await until(three_done)
        assert (seen.name, seen.succeeded, seen.failed, seen.total) == ("step", 2, 1, total)
        assert seen.rate > 0
        RELEASE[0].set()
        await runner.result(handle)
        assert await fan_out_progress(runner.client, handle.id) == []


@per_item
async def fails_in_a_batch(n: int) -> None:
    if n >= 90:
        raise ApplicationError("not yet")


@thread
async def backs_off() -> None:
    policy = RetryPolicy(initial_interval=timedelta(hours=1))
    await for_each(
        fails_in_a_batch, range(100), batch_size=50, retry_policy=policy, start_to_close_timeout=60
    )


async def test_a_client_sees_the_items_that_wait_for_a_retry(runner):
    async def settled():
        return [
            each for each in await fan_out_progress(runner.client, handle.id) if each.done == 90
        ]

    async with runner.running(backs_off, activities=[fails_in_a_batch.activity]) as handle:
        (seen,) = await until(settled)
    assert (seen.retrying, seen.running, seen.concurrency, seen.paused) == (10, 0, 100, False)


async def test_the_progress_of_a_workflow_that_does_not_exist_is_an_error(temporal):
    with pytest.raises(RPCError, match="not found"):
        await fan_out_progress(temporal.client, "nobody")


PROGRAM = """
import asyncio, os
from temporalio import workflow
from temporal_threads import for_each, per_item

@per_item
async def wait_for_go(n: int) -> None:
    while n == 2 and not os.path.exists("go"):
        await asyncio.sleep(0.02)

@workflow.defn
class Main:
    @workflow.run
    async def run(self) -> int:
        return (await for_each(wait_for_go, range(3), start_to_close_timeout=60)).succeeded
"""


async def test_run_draws_a_bar_on_a_terminal_and_keeps_stdout_clean(
    temporal, temporal_server, tmp_path
):
    workflow_id = f"waiting-{uuid.uuid4().hex}"
    (tmp_path / "waiting.py").write_text(PROGRAM)
    screen, terminal = os.openpty()
    env = {k: v for k, v in os.environ.items() if not k.startswith(("TEMPORAL_", "TTY_"))}
    env |= {"TERM": "xterm", "TEMPORAL_CONFIG_FILE": str(tmp_path / "none.toml")}
    process = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("temporal-threads"),
        *("run", "waiting.py", "--address", temporal_server.address, "--id", workflow_id),
        cwd=tmp_path,
        env=env,
        stdout=PIPE,
        stderr=terminal,
    )
    os.close(terminal)
    try:
        shown = b""
        while b"2/3" not in shown:
            shown += await asyncio.to_thread(os.read, screen, 4096)
        assert b"paused" not in shown
        await FanOutControl(temporal.client, workflow_id, timeout=60).pause()
        while b"2/3  paused" not in shown:
            shown += await asyncio.to_thread(os.read, screen, 4096)
        await FanOutControl(temporal.client, workflow_id, timeout=60).resume()
        (tmp_path / "go").touch()
        out, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
        os.close(screen)
    assert b"wait_for_go" in shown
    assert (process.returncode, out) == (0, b"3\n")
