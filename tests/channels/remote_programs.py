"""Channel programs that span child workflows. Run as a module, this is a worker to be killed."""

import asyncio
import random
import sys
from dataclasses import replace
from datetime import timedelta

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import (
    Channel,
    ChannelClosedError,
    ChildWorkflow,
    ThreadsPlugin,
    Variable,
    scope,
    select,
    spawn,
    spawn_each,
    thread,
    wait_all,
)
from tests.channels.model import SHORT, Model, Step, generate, perform
from tests.support import LIGHT_RUNNER

CHILD = ChildWorkflow(task_timeout=3)
DEPTHS = 3


def one_at_a_time(seed, most):
    """Give a program with one step to a round, as only that has one outcome across workflows."""
    capacities, rounds = generate(seed)
    steps = [
        replace(step, kind="start", timeout=0) if step.kind == "nowait" else step
        for steps, _ in rounds
        for step in steps
    ]
    return capacities, [([step], step.timeout == SHORT) for step in steps[:most]]


@thread
async def agent(
    depth: int,
    orders: Channel[Step],
    reports: Channel[list],
    a: Channel[int],
    b: Channel[int] | None = None,
    c: Channel[int] | None = None,
) -> None:
    """Takes steps from ``depth`` workflows down. It reports [] once each has reached the owner."""
    if depth:
        return await spawn(agent, depth - 1, orders, reports, a, b, c, placement=CHILD)
    channels, threads = [a, b, c], {}

    async def perform_and_report(step):
        ended = []
        try:
            await perform(channels, step, ended)
        finally:
            await reports.send(ended[0])

    async for step in orders:
        if step.kind == "close":
            channels[step.target].close()
        elif step.kind == "start":
            threads[step.target] = spawn(perform_and_report, step)
        elif step.target in threads:
            threads[step.target].cancel()
        await workflow.wait_condition(lambda: True)
        await reports.send([])
    for each in threads.values():
        each.cancel()


async def follow_program(seed, most):
    capacities, rounds = one_at_a_time(seed, most)
    channels = [Channel(capacity) for capacity in capacities]
    orders, reports = [Channel() for _ in range(DEPTHS)], Channel(1000)
    for depth in range(DEPTHS):
        spawn(agent, depth, orders[depth], reports, *channels)
    trace = []
    for number, (((step,), _), (expected, _)) in enumerate(
        zip(rounds, Model(capacities).run(rounds), strict=True)
    ):
        by = number if step.kind == "close" else step.target
        await orders[(seed + by) % DEPTHS].send(step)
        heard = [await reports.receive() for _ in range(len(expected) + 1)]
        trace.append([sorted(filter(None, heard)), [*map(len, channels)]])
    for each in orders:
        each.close()
    return trace


@thread
async def follows_programs(seeds: list[int], most: int) -> list:
    return await wait_all(*spawn_each(follow_program, seeds, most))


SENT = Variable("sent", list[list[int]])
RECEIVED = Variable("received", list[list[list[int]]])


async def race(who: int, channels: list, count: int) -> None:
    """Send and receive at random, through selects, bursts, timeouts and cancels."""
    rng, sent, received = random.Random(who), [], []
    for number in range(0, 100 * count, 100):
        timeout = rng.choice([0, 0.02, 0.2])
        picks = rng.sample(range(len(channels)), rng.randint(1, len(channels)))
        values = [rng.choice([None, [index, who, number]]) for index in picks]
        try:
            async with scope(timeout=rng.choice([0.01, None, None])):
                if len(picks) == 1 and values[0]:
                    for later in range(number, number + 12):
                        await channels[picks[0]].send([picks[0], who, later], timeout=timeout)
                        sent.append([picks[0], who, later])
                    continue
                cases = [
                    channels[index].sending(value) if value else channels[index]
                    for index, value in zip(picks, values, strict=True)
                ]
                picked = await select(*cases, timeout=timeout)
                if values[picked.index]:
                    sent.append(values[picked.index])
                elif not picked.closed:
                    received.append(picked.value)
        except (TimeoutError, ChannelClosedError):
            pass
    await SENT.add(sent)
    await RECEIVED.append(received)


async def drain(channel: Channel) -> None:
    received = []
    while True:
        assert len(channel) <= channel.capacity
        try:
            received.append(await channel.receive())
        except ChannelClosedError:
            return await RECEIVED.append(received)


@thread
async def racers(
    who: int, count: int, a: Channel[list[int]] | None = None, b: Channel[list[int]] | None = None
) -> None:
    """Each level has a channel of its own. Its racers use that and all those above."""
    channels = [each for each in (a, b) if each is not None]
    own = Channel([5, 0, 2][len(channels)])
    async with scope():
        spawn_each(race, range(10 * who, 10 * who + 3), [*channels, own], count)
        if len(channels) < 2:
            below = [2 * who, 2 * who + 1]
            spawn_each(racers, below, count, *channels, own, placement=CHILD)
    own.close()
    await drain(own)


@thread
async def races(seed: int, count: int) -> list:
    SENT.declare([])
    RECEIVED.declare([])
    await racers(seed, count)
    return [await SENT.get(), await RECEIVED.get()]


WORKFLOWS = [each.workflow for each in (agent, follows_programs, racers, races)]


async def serve(address, task_queue):
    await Worker(
        await Client.connect(address, plugins=[ThreadsPlugin(host_locks=False)]),
        task_queue=task_queue,
        workflows=WORKFLOWS,
        workflow_runner=LIGHT_RUNNER,
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    ).run()


if __name__ == "__main__":
    from tests.channels import remote_programs

    asyncio.run(remote_programs.serve(*sys.argv[1:]))
