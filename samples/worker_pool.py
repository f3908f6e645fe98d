"""Go's worker pool: goroutines, a result channel, an error channel and a wait group.

Each worker runs a benchmark as a child workflow, and all of them need the same machine.

    temporal-threads run samples/worker_pool.py
    temporal-threads run samples/worker_pool.py '["startup", "scroll"]'
"""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.exceptions import ActivityError, ApplicationError, ApplicationErrorCategory

from temporal_threads import (
    Channel,
    ChildWorkflow,
    Mutex,
    ThreadFailedError,
    WaitGroup,
    go,
    select,
    spawn,
    thread,
)

MACHINE = "bot-123"
TIMINGS_MS = {"startup": 412, "scroll": 16, "render": 87}


@dataclass
class Timing:
    benchmark: str
    milliseconds: int


@activity.defn
async def measure(benchmark: str, machine: str) -> int:
    if benchmark not in TIMINGS_MS:
        raise ApplicationError(
            f"it is not installed on {machine}",
            non_retryable=True,
            category=ApplicationErrorCategory.BENIGN,
        )
    activity.logger.info("Running %s on %s", benchmark, machine)
    await asyncio.sleep(0.1)
    return TIMINGS_MS[benchmark]


@thread
async def run_benchmark(benchmark: str) -> Timing:
    async with Mutex("perf").lock(MACHINE, unlock_timeout=timedelta(minutes=10)):
        milliseconds = await workflow.execute_activity(
            measure, args=[benchmark, MACHINE], start_to_close_timeout=timedelta(minutes=5)
        )
    return Timing(benchmark, milliseconds)


@workflow.defn
class WorkerPool:
    @workflow.run
    async def run(self, benchmarks: list[str] | None = None) -> str:
        if benchmarks is None:
            benchmarks = ["startup", "scroll", "teleport", "render"]
        results = Channel[Timing](name="results")
        errors = Channel[str](name="errors")
        workers = WaitGroup()

        async def work(benchmark: str) -> None:
            try:
                timing = await spawn(run_benchmark, benchmark, placement=ChildWorkflow())
                await results.send(timing)
            except ThreadFailedError as error:
                cause = error.cause.cause if isinstance(error.cause, ActivityError) else error.cause
                await errors.send(f"{benchmark} failed: {cause}")
            finally:
                workers.done()

        async def close_when_done() -> None:
            await workers.wait()
            results.close()
            errors.close()

        for benchmark in benchmarks:
            workers.add(1)
            go(work, benchmark)
        go(close_when_done)

        # The channels have no buffers and close together, so one closed means both are drained.
        lines = []
        while not (picked := await select(results, errors)).closed:
            if picked.index == 0:
                lines.append(f"{picked.value.benchmark} took {picked.value.milliseconds} ms")
            else:
                lines.append(picked.value)
        return "\n".join(sorted(lines))
