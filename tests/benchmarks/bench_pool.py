"""How busy a pool keeps its bots, and what an uncontended ``lock run`` costs."""

import asyncio
import os
import statistics
import sys
import time
import uuid
from pathlib import Path

import psutil
from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import ResourcePool, ThreadsPlugin
from temporal_threads_dev_server import DevServer
from temporal_threads_dev_server.process import child_process
from tests.benchmarks.pool_bots import BOTS
from tests.benchmarks.pool_workflows import AssignedJob, Job

JOBS = 32
JOB_SECONDS = 1.0
RUNS = 9
COMMAND_RUNS = 5


async def run_jobs(client, namespace, seconds=JOB_SECONDS):
    """When each began and ended on its bot. With no namespace they use no pool."""
    return await asyncio.gather(
        *(
            client.execute_workflow(
                Job.run if namespace else AssignedJob.run,
                args=[namespace or f"single-{BOTS[job % len(BOTS)]}", seconds],
                id=str(uuid.uuid4()),
                task_queue="jobs",
            )
            for job in range(JOBS)
        )
    )


def busy_share(spans, since=None):
    """Percent of the bots' time, by default since the first job's start on a bot."""
    starts, ends = zip(*spans, strict=True)
    return 100 * (sum(ends) - sum(starts)) / len(BOTS) / (max(ends) - (since or min(starts)))


def hand_off_ms(spans):
    """The mean time from a job's end to the start of the next on that bot."""
    starts, ends = map(sorted, zip(*spans, strict=True))
    return 1000 * (sum(starts[len(BOTS) :]) - sum(ends[: -len(BOTS)])) / (JOBS - len(BOTS))


def cpu_seconds(pids):
    """Used so far by this benchmark, and by the whole machine."""
    machine = psutil.cpu_times()
    ours = time.process_time() + sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
    return ours, machine.user + machine.nice + machine.system


async def new_pool(client):
    namespace = uuid.uuid4().hex
    for bot in BOTS:
        await ResourcePool(namespace, "bots", client=client).add(bot)
    return namespace


async def measured(client, pids):
    namespace = await new_pool(client)
    first_use = await run_jobs(client, namespace)
    before, began = cpu_seconds(pids), time.monotonic()
    spans = await run_jobs(client, namespace)
    ours, everyone = (now - then for now, then in zip(cpu_seconds(pids), before, strict=True))
    others = max(everyone - ours, 0) / (time.monotonic() - began) / psutil.cpu_count()
    return {
        ("bots busy, first start to last end", "%"): busy_share(spans),
        ("the same, from submission", "%"): busy_share(spans, began),
        ("the first, on a pool's first use", "%"): busy_share(first_use),
        ("the first, with jobs assigned and no lock", "%"): busy_share(await run_jobs(client, "")),
        ("a bot is idle between two jobs", "ms"): hand_off_ms(spans),
        ("CPU a job, server and workers", "ms"): ours / JOBS * 1000,
        ("CPU taken by other programs meanwhile", "%"): others * 100,
    }


async def pool_runs(server):
    client = await Client.connect(server.address, plugins=[ThreadsPlugin()])
    command = [sys.executable, "-m", "tests.benchmarks.pool_bots", server.address]
    async with (
        child_process(command, env=os.environ, output=sys.stderr.buffer) as bots,
        Worker(client, task_queue="jobs", workflows=[Job, AssignedJob]),
    ):
        await run_jobs(client, await new_pool(client), 0)
        return [await measured(client, [server.pid, bots.pid]) for _ in range(RUNS)]


async def command_ms(*words):
    """The first run, which may compile bytecode or start the lock, is left out."""
    program, times = Path(sys.executable).with_name("temporal-threads"), []
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    for _ in range(1 + COMMAND_RUNS):
        began = time.perf_counter()
        process = await asyncio.create_subprocess_exec(
            program, *words, stdout=asyncio.subprocess.DEVNULL, env=environment
        )
        if await process.wait():
            raise RuntimeError(f"{words} exited with status {process.returncode}")
        times.append((time.perf_counter() - began) * 1000)
    return times[1:]


def show(what, values, unit):
    spread = f"({min(values):.1f} to {max(values):.1f})"
    print(f"  {what:44}{statistics.median(values):7.1f} {unit:2} {spread}", flush=True)


async def main():
    for tuned in (True, False):
        name = "Tuned" if tuned else "Stock"
        print(f"{name} server, {len(BOTS)} bots, {JOBS} jobs of {JOB_SECONDS:g} s")
        async with DevServer(tuned=tuned) as server:
            runs = await pool_runs(server)
            for what, unit in runs[0]:
                show(what, [run[what, unit] for run in runs], unit)
            words = ["--address", server.address, "lock", "run", "bench", "r", "--", "true"]
            show("lock run -- true", await command_ms(*words), "ms")
    print("No server")
    show("temporal-threads --version", await command_ms("--version"), "ms")
