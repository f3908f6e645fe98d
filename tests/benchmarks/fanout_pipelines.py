"""The workflows that benchmark data pipelines, and a worker for them: ``-m ... ADDRESS QUEUE``."""

import asyncio
import sys
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from temporal_threads import ChildWorkflow, for_each, map_reduce, paged, thread

with workflow.unsafe.imports_passed_through():
    from tests.benchmarks import fanout_pipeline_work as work
    from tests.benchmarks.fanout_programs import load
    from tests.benchmarks.fanout_rows import Row, make_rows
    from tests.benchmarks.fanout_sliding_window import WINDOW, step, take_steps

TIMEOUT = {"start_to_close_timeout": timedelta(minutes=2)}
BACK_OFFS = {"1ms": RetryPolicy(timedelta(milliseconds=1), maximum_attempts=3), "default": None}


@thread
async def document(n: int, steps: int) -> None:
    await take_steps(n, steps)


@workflow.defn
class Bench:
    @workflow.run
    async def run(self, way: str, count: int) -> dict | None:
        rows, findings = paged(work.load_rows, count), None
        match way.split():
            case ["sum"]:
                numbers = paged(load, count, page_size=10_000)
                total = await map_reduce(work.square, numbers, **TIMEOUT)
                assert total == (count - 1) * count * (2 * count - 1) // 6
                return None
            case ["slow", seconds]:
                report = await for_each(work.note_end, rows, float(seconds), **TIMEOUT)
                findings = await workflow.execute_activity(work.take_stops, **TIMEOUT)
            case ["failing", tenths, back_off]:
                rows, policy = make_rows(Row, range(count)), BACK_OFFS[back_off]
                report = await for_each(
                    work.fail_once, rows, int(tenths), retry_policy=policy, **TIMEOUT
                )
            case ["sqlite", function, synchronous]:
                # SQLite has one writer, so more activities at once would only wait for each other.
                await workflow.execute_activity(work.make_table, synchronous, **TIMEOUT)
                report = await for_each(getattr(work, function), rows, concurrency=4, **TIMEOUT)
                assert await workflow.execute_activity(work.count_rows, **TIMEOUT) == count
            case ["threads", steps]:
                placement = ChildWorkflow(id=workflow.info().workflow_id + "-{item}")
                report = await for_each(
                    document,
                    paged(load, count),
                    int(steps),
                    placement=placement,
                    concurrency=WINDOW,
                )
        assert report.succeeded == count
        return findings


if __name__ == "__main__":
    asyncio.run(work.serve(*sys.argv[1:], [Bench, document.workflow], [load, step]))
