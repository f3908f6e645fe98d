"""What being observable costs: for each thread, for each turn of a lock, and for a query."""

import timeit
from functools import partial

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import Channel, ThreadsPlugin, go
from temporal_threads.locks.table.policies import policy_for
from temporal_threads.locks.table.table import Table
from temporal_threads.observe.record import snapshot
from temporal_threads.observe.record.lock_table import lock_details
from temporal_threads.proto.locks_pb2 import Request, State, Ticket
from temporal_threads.proto.observe_pb2 import TreeRequest
from temporal_threads.runtime import wire
from temporal_threads.runtime.run import current_run
from temporal_threads.threads.tree import LocalTree, ThreadObserver
from temporal_threads_dev_server import DevServer
from tests.benchmarks.bench_channels import ONE_LONG_TASK, THREADS, join_threads, medians
from tests.locks.simulated_lock import CONFIG
from tests.support import LIGHT_RUNNER, MINUTE


async def join_under(observer):
    current_run().part(LocalTree).observe_with(observer)
    await join_threads(THREADS)


async def receives(channel):
    await channel.receive()


@workflow.defn
class MeasureObserving:
    @workflow.run
    async def run(self) -> list[str]:
        run = current_run()
        bare, observed = await medians(
            partial(join_under, ThreadObserver()),
            partial(join_under, run.part(LocalTree).observer),
            rounds=21,
        )
        jobs, sizes = Channel(name="jobs"), []
        for n in range(THREADS):
            go(receives, jobs, name=f"worker-{n}")
        await workflow.sleep(0.001)

        async def answer():
            sizes.append(len(wire.encode(snapshot.tree(run, TreeRequest())).payload.data))

        (query,) = await medians(answer)
        return [
            f"spawn and join {THREADS:,}: {observed * 1e3:.0f} ms, with hooks that do nothing "
            f"{bare * 1e3:.0f} ms, {observed / bare:.2f}x",
            f"tree of {THREADS:,} waiting threads: {query * 1e3:.0f} ms, {sizes[0]:,} bytes",
        ]


def details_microseconds(waiters):
    table = Table(State(next_token=1), CONFIG, policy_for)
    for n in range(waiters + 1):
        table.apply(Ticket(workflow_id=f"jobs/{n}", request=Request(id=f"r{n}", run_id="r")), 1)
    return min(timeit.repeat(partial(lock_details, table), number=100)) * 1e4


async def main():
    async with DevServer() as server:
        plugin = ThreadsPlugin(host_locks=False, tuning=ONE_LONG_TASK)
        client = await Client.connect(server.address, plugins=[plugin])
        # Debug mode lifts the two-second limit, as all the rounds share one activation.
        async with Worker(
            client,
            task_queue="bench",
            workflows=[MeasureObserving],
            workflow_runner=LIGHT_RUNNER,
            debug_mode=True,
        ):
            lines = await client.execute_workflow(
                MeasureObserving.run, id="bench", task_queue="bench", task_timeout=2 * MINUTE
            )
    print(*lines, sep="\n")
    for waiters in (20, 5_000):
        print(f"a lock's details with {waiters:,} waiters: {details_microseconds(waiters):.0f} us")
