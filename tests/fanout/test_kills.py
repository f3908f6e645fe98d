"""However its workers are killed, a total counts each item once, and ``on_failed`` misses none."""

import asyncio
import sys
from asyncio.subprocess import PIPE
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from temporal_threads.testing import events
from tests.fanout import doomed_pipeline
from tests.fanout.doomed_pipeline import COUNT, FAILING, INITIAL, PATIENCE, STATES, lines_of
from tests.fanout.support import fan_out_runs

pytestmark = pytest.mark.slow


@asynccontextmanager
async def worker_process(*arguments):
    """Run a worker, and kill it when the block ends."""
    program = ("-m", doomed_pipeline.__name__, *arguments)
    process = await asyncio.create_subprocess_exec(
        sys.executable, *program, stdin=PIPE, stdout=PIPE
    )
    try:
        yield process
    finally:
        process.kill()
        await process.wait()


@pytest.mark.parametrize("kind", ["per_item", "per_batch"])
async def test_a_kill_at_each_stage_changes_neither_the_total_nor_the_dead_letters(
    low_limits_runner, low_limits_server, tmp_path, kind
):
    runner, pipeline = low_limits_runner, doomed_pipeline.pipeline
    runner.temporal.know(pipeline.workflow)
    place = (low_limits_server.address, runner.temporal.task_queue)
    (tmp_path / "calls").touch()
    handle = await runner.start(pipeline, kind, str(tmp_path), task_timeout=PATIENCE)
    result = asyncio.ensure_future(handle.result())
    for state in STATES:
        async with worker_process(*place, state) as process:
            said = asyncio.ensure_future(process.stdout.readline())
            await asyncio.wait([said, result], return_when=asyncio.FIRST_COMPLETED)
            assert not result.done(), f"it ended before it was {state}: {result.result()}"
            assert said.result().decode() == f"{state}\n"
    async with worker_process(*place):
        total = await result

    assert sorted(total) == [INITIAL, *(n for n in range(COUNT) if n not in FAILING)]
    assert {*lines_of(tmp_path, "dead letters")} == {f"{n} {n} bad {n}" for n in FAILING}
    # This item succeeded in the batch that was killed. So it ran twice, and yet it counted once.
    assert Counter(lines_of(tmp_path, "calls"))[str(FAILING[0] - 1)] > 1
    runs = await fan_out_runs(runner)
    assert len({run.workflow_id for run in runs}) > 1
    assert any(events.start_of(run).continued_execution_run_id for run in runs)
