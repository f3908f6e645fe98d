"""In-workflow threads and channels, beside plain asyncio in the same workflow."""

import asyncio
import gc
import statistics
import time
import tracemalloc
from functools import partial

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import Channel, ThreadsPlugin, WaitGroup, spawn, wait_all
from temporal_threads.runtime.tuning import Tuning
from temporal_threads_dev_server import DevServer
from tests.support import LIGHT_RUNNER, MINUTE

ROUNDS = 9
TRIPS = 20_000
# All the rounds share one activation, which the defaults would refuse or spread out.
ONE_LONG_TASK = Tuning(threads_per_task=10**9, work_per_task=10**9)
THREADS = 10_000


async def ping_pong_channels(trips, capacity):
    ping, pong = Channel(capacity), Channel(capacity)

    async def serve():
        for n in range(trips):
            await ping.send(n)
            await pong.receive()

    async def answer():
        for _ in range(trips):
            await pong.send(await ping.receive())

    await wait_all(spawn(serve), spawn(answer))


async def ping_pong_queues(trips):
    ping, pong = asyncio.Queue(1), asyncio.Queue(1)

    async def serve():
        for n in range(trips):
            await ping.put(n)
            await pong.get()

    async def answer():
        for _ in range(trips):
            await pong.put(await ping.get())

    await asyncio.gather(serve(), answer())


async def nothing():
    pass


async def join_threads(count):
    for thread in [spawn(nothing) for _ in range(count)]:
        await thread


async def join_tasks(count):
    for task in [asyncio.create_task(nothing()) for _ in range(count)]:
        await task


async def wake_by_channel(count):
    """Each waiter wakes the next. Like its twin, it times the waking alone."""
    channels = [Channel() for _ in range(count + 1)]

    async def relay(n):
        await channels[n + 1].send(await channels[n].receive())

    for n in range(count):
        spawn(relay, n)
    await asyncio.sleep(0)
    with Stopwatch() as watch:
        await channels[0].send(None)
        await channels[count].receive()
    return watch.seconds


async def wake_by_event(count):
    events = [asyncio.Event() for _ in range(count + 1)]

    async def relay(n):
        await events[n].wait()
        events[n + 1].set()

    tasks = [asyncio.create_task(relay(n)) for n in range(count)]
    await asyncio.sleep(0)
    with Stopwatch() as watch:
        events[0].set()
        await tasks[-1]
    return watch.seconds


async def wake_by_condition(count):
    turn = -1

    async def relay(n):
        nonlocal turn
        await workflow.wait_condition(lambda: turn == n)
        turn += 1

    tasks = [asyncio.create_task(relay(n)) for n in range(count)]
    await asyncio.sleep(0)
    with Stopwatch() as watch:
        turn = 0
        await tasks[-1]
    return watch.seconds


async def idle_bytes(start, wait, release):
    gc.collect()
    tracemalloc.start()
    waiters = [start(wait) for _ in range(THREADS)]
    await asyncio.sleep(0)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    release()
    for waiter in waiters:
        await waiter
    return size / THREADS


class Stopwatch:
    """This thread's processor time, so that other programs disturb it less."""

    def __enter__(self):
        gc.collect()
        self._began = time.thread_time()
        return self

    def __exit__(self, *_):
        self.seconds = time.thread_time() - self._began


async def medians(*cases, rounds=ROUNDS):
    """The cases take turns, so that drift in the machine's speed hits them alike."""
    times = [[] for _ in cases]
    for _ in range(rounds):
        for case, own in zip(cases, times, strict=True):
            with Stopwatch() as watch:
                part = await case()
            own.append(part or watch.seconds)
    return [statistics.median(own) for own in times]


@workflow.defn
class Measure:
    @workflow.run
    async def run(self) -> list[str]:
        rendezvous, buffered, queues = await medians(
            partial(ping_pong_channels, TRIPS, 0),
            partial(ping_pong_channels, TRIPS, 1),
            partial(ping_pong_queues, TRIPS),
        )
        threads, tasks = await medians(partial(join_threads, THREADS), partial(join_tasks, THREADS))
        few, many, by_event = await medians(
            partial(wake_by_channel, THREADS // 10),
            partial(wake_by_channel, THREADS),
            partial(wake_by_event, THREADS),
        )
        (conditions,) = await medians(partial(wake_by_condition, THREADS), rounds=1)
        group, event = WaitGroup(), asyncio.Event()
        group.add()
        per_thread = await idle_bytes(spawn, group.wait, group.done)
        per_task = await idle_bytes(lambda fn: asyncio.create_task(fn()), event.wait, event.set)
        return [
            f"ping-pong, asyncio.Queue(1): {TRIPS / queues:,.0f} round trips/s",
            f"ping-pong, Channel(0): {TRIPS / rendezvous:,.0f}/s, {queues / rendezvous:.2f}x",
            f"ping-pong, Channel(1): {TRIPS / buffered:,.0f}/s, {queues / buffered:.2f}x",
            f"spawn and join {THREADS:,}: {threads * 1e3:.0f} ms, bare tasks {tasks * 1e3:.0f} ms, "
            f"{threads / tasks:.2f}x their time",
            f"wake {THREADS:,} one by one: {many * 1e3:.0f} ms, wait_condition "
            f"{conditions * 1e3:,.0f} ms (one round), {conditions / many:.0f}x faster",
            f"the same with an asyncio.Event each: {by_event * 1e3:.0f} ms, so ours take "
            f"{many / by_event:.1f}x their time",
            f"wake {THREADS // 10:,} one by one: {few * 1e3:.1f} ms, so ten times as many take "
            f"{many / few:.1f}x as long",
            f"memory while idle: {per_thread:,.0f} bytes a thread, {per_task:,.0f} a bare task",
        ]


async def main():
    async with DevServer() as server:
        plugin = ThreadsPlugin(host_locks=False, tuning=ONE_LONG_TASK)
        client = await Client.connect(server.address, plugins=[plugin])
        # Debug mode lifts the two-second limit, which wait_condition would break.
        async with Worker(
            client,
            task_queue="bench",
            workflows=[Measure],
            workflow_runner=LIGHT_RUNNER,
            debug_mode=True,
        ):
            handle = await client.start_workflow(
                Measure.run, id="bench", task_queue="bench", task_timeout=2 * MINUTE
            )
            print(*await handle.result(), sep="\n")
        events = len((await handle.fetch_history()).events)
        print(f"history: {events} events in all; an empty workflow has 5")
