"""What priorities and readers cost, and that a plain mutex does not pay for them.

The plain mutex is set beside that of the release, or of another commit:
``make bench ARGS=lab BEFORE=COMMIT``. With ``BEFORE=HEAD``, the ratios show the noise alone.
"""

import asyncio
import os
import statistics
import tempfile
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import ThreadsPlugin
from temporal_threads.client.events import kind_of
from temporal_threads.locks.protocol.terms import FIRST_PRIORITY, LAST_PRIORITY
from temporal_threads_dev_server import DevServer
from tests.benchmarks.bench_locks import QUEUE_LENGTHS, Side, cost_with_queue, until_waiting
from tests.benchmarks.grant_times import GRANT_TIMES, RELEASE_TIMES
from tests.benchmarks.lock_versions import TARGET, compare_versions
from tests.benchmarks.lock_workflows import Caller, Holder
from tests.upgrade.versions import RELEASE_COMMIT, export

# A stock server is slow, but its pace is steady, so few pairs will do.
SIZES = {
    "Tuned": {"rounds": 2, "contended": 24, "uncontended": 50, "closed": 100},
    "Stock": {"rounds": 1, "contended": 6, "uncontended": 6, "closed": 12},
}
PRIORITIES = [{"priority": level} for level in range(FIRST_PRIORITY, LAST_PRIORITY + 1)]
TIMED_HAND_OFFS = 400
READERS, HAND_OFFS = 100, 10
READER_RUNS = 3


async def plain_mutex(commit):
    with tempfile.TemporaryDirectory() as folder:
        export(commit, Path(folder))
        for name, sizes in SIZES.items():
            print(
                f"{name} server, a plain mutex beside that of {commit}: the median ratio, and its "
                f"95% interval. The target is {TARGET}x",
                flush=True,
            )
            async with DevServer(tuned=name == "Tuned") as server:
                await compare_versions(server.address, Path(folder), **sizes)


@asynccontextmanager
async def callers_and_holders(tuned=True):
    async with DevServer(tuned=tuned) as server:
        client = await Client.connect(server.address, plugins=[ThreadsPlugin()])
        async with Worker(
            client, task_queue="lab", workflows=[Caller, Holder], max_cached_workflows=2000
        ):
            yield Side(client, "Caller", "lab"), Side(client, "Holder", "lab")


async def mixed_priorities():
    """The short queue is timed before and after the long one, to show how the machine drifts."""
    short, long = QUEUE_LENGTHS
    lengths, costs = (short, long, short), []
    for waiters in lengths:
        async with callers_and_holders() as (callers, _):
            costs.append(await cost_with_queue(callers, waiters, TIMED_HAND_OFFS, PRIORITIES))
    baseline = statistics.mean(costs[::2])
    print("Tuned server, a hand-off by the number of waiters, a fifth of them at each priority")
    for waiters, cost in zip(lengths, costs, strict=True):
        print(f"  {waiters:5} waiters {cost:7.1f} ms  {cost / baseline:.2f}x", flush=True)


async def until_entered(resource, count):
    while len(GRANT_TIMES[resource]) < count:
        await asyncio.sleep(0.1)


async def behind_a_writer(holders, start_waiter, count):
    """Let a writer leave once ``count`` wait, and give their handles when all have entered."""
    resource = str(uuid.uuid4())
    writer = await holders.start(resource, False)
    await until_entered(resource, 1)
    handles = [await start_waiter(resource) for _ in range(count)]
    await until_waiting(holders.client, resource, count, pause=0.2)
    # The waiters' last workflow tasks, and the lock's, must not count towards the time.
    await asyncio.sleep(0.5)
    await writer.signal(Holder.leave)
    await until_entered(resource, 1 + count)
    return resource, handles


def ms_since_writer_left(resource, moment):
    return (moment - RELEASE_TIMES[resource][0]) * 1000


async def hand_offs_ms(callers, holders):
    resource, handles = await behind_a_writer(holders, lambda r: callers.start(r, 1), HAND_OFFS)
    await asyncio.gather(*(handle.result() for handle in handles))
    return ms_since_writer_left(resource, GRANT_TIMES[resource][-1])


async def readers_ms(holders):
    """Give the times until the lock has committed the last grant, and until that reader runs."""
    resource, handles = await behind_a_writer(holders, lambda r: holders.start(r, True), READERS)
    history = await holders.client.get_workflow_handle(f"mutex:bench:{resource}").fetch_history()
    first_signals = {}
    for event in history.events:
        if kind_of(event) == "signal_external_workflow_execution_initiated":
            to = event.signal_external_workflow_execution_initiated_event_attributes
            first_signals.setdefault(to.workflow_execution.workflow_id, event.event_time)
    granted = max(first_signals[handle.id].ToNanoseconds() for handle in handles) / 1e9
    for handle in handles:
        await handle.signal(Holder.leave)
    await asyncio.gather(*(handle.result() for handle in handles))
    return [ms_since_writer_left(resource, at) for at in (granted, GRANT_TIMES[resource][-1])]


async def readers(tuned):
    async with callers_and_holders(tuned) as (callers, holders):
        await hand_offs_ms(callers, holders)
        runs = [
            (await hand_offs_ms(callers, holders), *await readers_ms(holders))
            for _ in range(READER_RUNS)
        ]
    print(f"{'Tuned' if tuned else 'Stock'} server, from the end of a writer's block until")
    titles = [
        f"{HAND_OFFS} waiting writers have entered in turn",
        f"the lock has granted {READERS} waiting readers",
        "the last of those readers has entered",
    ]
    baseline = statistics.median(run[0] for run in runs)
    for title, times in zip(titles, zip(*runs, strict=True), strict=True):
        median, spread = statistics.median(times), f"({min(times):.0f} to {max(times):.0f})"
        print(f"  {title:42}{median:6.0f} ms {spread:15} {median / baseline:.2f}x", flush=True)


async def main():
    await plain_mutex(os.environ.get("BEFORE") or RELEASE_COMMIT)
    await mixed_priorities()
    await readers(tuned=True)
    await readers(tuned=False)
