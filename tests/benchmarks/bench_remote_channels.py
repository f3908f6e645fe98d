"""Values a second between a child workflow and its parent, beside plain signals."""

import statistics
import time
import uuid

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import Channel, ChildWorkflow, ThreadsPlugin, spawn, thread
from temporal_threads_dev_server import DevServer
from tests.support import LIGHT_RUNNER

RUNS = 3


@workflow.defn
class PlainSender:
    @workflow.run
    async def run(self, count: int, batch: int) -> None:
        # Signals that are not awaited one by one may arrive in any order.
        parent = workflow.get_external_workflow_handle(workflow.info().parent.workflow_id)
        for start in range(0, count, batch):
            await parent.signal("values", list(range(start, start + batch)))


@workflow.defn
class PlainReceiver:
    def __init__(self) -> None:
        self.received = []

    @workflow.run
    async def run(self, count: int, batch: int) -> bool:
        await workflow.execute_child_workflow(PlainSender.run, args=[count, batch])
        return self.received == list(range(count))

    @workflow.signal
    def values(self, values: list[int]) -> None:
        self.received += values


@thread
async def sends(count: int, values: Channel[int]) -> None:
    for value in range(count):
        await values.send(value)
    values.close()


@thread
async def receives(count: int, values: Channel[int]) -> bool:
    return [value async for value in values] == list(range(count))


@thread
async def upwards(count: int, capacity: int) -> bool:
    values = Channel[int](capacity)
    spawn(sends, count, values, placement=ChildWorkflow())
    return await receives(count, values)


@thread
async def downwards(count: int, capacity: int) -> bool:
    values = Channel[int](capacity)
    spawn(sends, count, values)
    return await spawn(receives, count, values, placement=ChildWorkflow())


CASES = {
    "plain signals": (PlainReceiver, 100, 1),
    "plain signals, 100 values in each": (PlainReceiver, 10_000, 100),
    "sends, Channel(0)": (upwards.workflow, 100, 0),
    "sends, Channel(1)": (upwards.workflow, 100, 1),
    "sends, Channel(100)": (upwards.workflow, 10_000, 100),
    "receives, Channel(100)": (downwards.workflow, 100, 100),
}


async def values_per_second(client, queue, root, count, setting):
    began = time.perf_counter()
    assert await client.execute_workflow(
        root.run, args=[count, setting], id=str(uuid.uuid4()), task_queue=queue
    )
    return count / (time.perf_counter() - began)


async def on_server(tuned):
    async with DevServer(tuned=tuned) as server:
        plain = await Client.connect(server.address)
        ours = await Client.connect(server.address, plugins=[ThreadsPlugin(host_locks=False)])
        threads = [each.workflow for each in (sends, receives, upwards, downwards)]
        async with (
            Worker(
                plain,
                task_queue="plain",
                workflows=[PlainSender, PlainReceiver],
                workflow_runner=LIGHT_RUNNER,
            ),
            Worker(ours, task_queue="ours", workflows=threads, workflow_runner=LIGHT_RUNNER),
        ):
            rates = {name: [] for name in CASES}
            for _ in range(RUNS):
                for name, case in CASES.items():
                    side = (plain, "plain") if name.startswith("plain") else (ours, "ours")
                    rates[name].append(await values_per_second(*side, *case))
    print("Tuned server" if tuned else "Stock server")
    baseline = statistics.median(rates["plain signals"])
    for name, samples in rates.items():
        rate = statistics.median(samples)
        print(f"  {name:36}{rate:8.1f} values/s {rate / baseline:7.2f}x", flush=True)


async def main():
    await on_server(tuned=True)
    await on_server(tuned=False)
