"""What locks cost: billed actions and calls by the server's own counters, and history events.

Each case has a namespace to itself, by which the server labels its counters.
"""

import asyncio
import sys
import time
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from unittest.mock import patch

from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import Mutex, ResourcePool, ThreadsPlugin
from temporal_threads.locks.in_workflow import outbox
from temporal_threads.locks.status.query import query_state
from temporal_threads.locks.table import step
from temporal_threads.runtime.tuning import Tuning
from temporal_threads_dev_server import DevServer
from tests.benchmarks.cost_workflows import Guarded, Holds, Locks, idle
from tests.metrics import read_metrics
from tests.support import until

DAY = 86_400
SPEED_UP = 360
"""A day of waiting is measured with every one of the library's intervals this much shorter."""
WINDOW_SECONDS = 60
LOCKS = 20
WAITS = [("mutex", "mutex"), ("semaphore", "semaphore"), ("pool", "pool")]
WAITS += [("mutex", "pool"), ("pool", "mutex")]
"""The kinds of the holder and the waiter. The pool's one member is the mutex."""


class Case:
    """A client and a worker in one namespace."""

    def __init__(self, client):
        self.client, self.namespace = client, client.namespace

    async def start(self, workflow, *args):
        return await self.client.start_workflow(
            workflow.run, args=args, id=uuid.uuid4().hex, task_queue="cost"
        )

    async def until(self, lock_id, holders, waiters):
        async def reached():
            state = await query_state(self.client, lock_id)
            return state and (len(state.holders), len(state.waiters)) == (holders, waiters)

        await until(reached)

    def actions(self, metrics):
        """Count the billed actions, by type, without this benchmark's own queries."""
        counted = metrics.by("action_type", "action", namespace=self.namespace)
        # The server counts markers both singly and by workflow task. The second is what is billed.
        return {
            kind: count
            for kind, count in counted.items()
            if not kind.startswith("command_RecordMarker") and kind != "grpc_QueryWorkflow"
        }

    async def events(self):
        runs = [run async for run in self.client.list_workflows()]
        handles = [self.client.get_workflow_handle(run.id, run_id=run.run_id) for run in runs]
        return sum([(await handle.describe()).history_length for handle in handles])


@asynccontextmanager
async def cases(count, tuning=None, tuned=True):
    names = [f"case{number}" for number in range(count)]
    async with DevServer(namespaces=names, tuned=tuned) as server, AsyncExitStack() as stack:
        found = []
        for name in names:
            plugin = ThreadsPlugin(tuning=tuning)
            client = await Client.connect(server.address, namespace=name, plugins=[plugin])
            worker = Worker(
                client, task_queue="cost", workflows=[Holds, Locks, Guarded], activities=[idle]
            )
            await stack.enter_async_context(worker)
            found.append(Case(client))
        yield server, found


def lock_id(kind):
    return "pool:cost:bots" if kind == "pool" else f"{kind}:cost:r"


def row(title, figure, note=""):
    print(f"  {title:58}{figure:>8}  {note}", flush=True)


def spelt_out(actions, per=1):
    names = {kind: kind.split("_", 1)[-1].removesuffix("WorkflowExecution") for kind in actions}
    return ", ".join(f"{count / per:.3g} {names[kind]}" for kind, count in sorted(actions.items()))


@asynccontextmanager
async def sped_up():
    """Shorten every interval of a wait, and give the ``Tuning`` that goes with that."""
    usual = Tuning()
    names = ["first_repeat", "quiet_probe", "loan_term", "loan_repeat"]
    shorter = {f"{name}_seconds": getattr(usual, f"{name}_seconds") / SPEED_UP for name in names}
    intervals = ["_PROBE_INTERVAL_MS", "_LONGEST_PROBE_INTERVAL_MS", "_LONGEST_RECALL_INTERVAL_MS"]
    with (
        patch.multiple(step, **{name: getattr(step, name) // SPEED_UP for name in intervals}),
        patch.object(outbox, "_LONGEST_REPEAT_SECONDS", outbox._LONGEST_REPEAT_SECONDS / SPEED_UP),
    ):
        yield replace(usual, **shorter)


async def waiting():
    print(f"The first day of a holder and a waiter, run {SPEED_UP} times as fast")
    async with sped_up() as tuning, cases(len(WAITS), tuning) as (server, found):
        for case, (holder, waiter) in zip(found, WAITS, strict=True):
            if "pool" in (holder, waiter):
                await ResourcePool("cost", "bots", client=case.client).add("r")
            await case.start(Holds, holder, "r")
            await case.until(lock_id(holder), 1, 0)
        before, events = await read_metrics(server), [await case.events() for case in found]
        for case, (_, waiter) in zip(found, WAITS, strict=True):
            await case.start(Holds, waiter, "r")
        await asyncio.sleep(DAY / SPEED_UP)
        during = await read_metrics(server) - before
        for case, (holder, waiter), earlier in zip(found, WAITS, events, strict=True):
            actions = round(sum(case.actions(during).values()))
            note = f"actions, {await case.events() - earlier:,} events"
            row(f"a {holder} holder, a {waiter} waiter", actions, note)


async def noticing():
    print("A holder that is terminated while another waits")
    async with cases(1) as (_, [case]):
        holder = await case.start(Holds, "mutex", "r")
        await case.until(lock_id("mutex"), 1, 0)
        await case.start(Holds, "mutex", "r")
        await case.until(lock_id("mutex"), 1, 1)
        began = time.monotonic()
        await holder.terminate()

        async def noticed():
            return (await query_state(case.client, lock_id("mutex"))).holders[0].free_at_ms

        await until(noticed)
        row("seconds until the lock has noticed", f"{time.monotonic() - began:.1f}")


async def scripts_and_guards():
    counts = [1, 10, 60]
    async with cases(2 + len(counts)) as (server, [holds, waits, *guarded]):
        for case, count in zip(guarded, counts, strict=True):
            await case.start(Guarded, count)
        await waits.start(Holds, "mutex", "r")
        await waits.until(lock_id("mutex"), 1, 0)
        waiter = asyncio.ensure_future(Mutex("cost", client=waits.client).lock("r", None))
        async with Mutex("cost", client=holds.client).lock("r", None):
            await asyncio.sleep(10)
            before, began = await read_metrics(server), time.monotonic()
            await asyncio.sleep(2 * WINDOW_SECONDS)
            during, seconds = await read_metrics(server) - before, time.monotonic() - began
        waiter.cancel()
        await asyncio.wait([waiter])
    print(f"A script with the default patience, from {seconds:.0f} s")
    for title, case in [("holds", holds), ("waits", waits)]:
        beats = during.calls("RecordActivityTaskHeartbeatById", case.namespace)
        row(f"one that {title}", f"{round(beats / seconds * DAY, -2):,.0f}", "heartbeats a day")
    print("Guarding activities under one lease, on one worker")
    for case, count in zip(guarded, counts, strict=True):
        calls = during.calls("DescribeWorkflowExecution", case.namespace)
        row(f"{count} activities", f"{calls / seconds * 2.5:.1f}", "describes every 2.5 s")


async def from_idle():
    print(f"A lock from idle until its workflow has closed again, mean of {LOCKS}")
    titles = ["a new ID", "a new ID, with no unlock_timeout", "an ID that was used before"]
    async with cases(3, Tuning(lock_idle_seconds=2)) as (server, found):

        async def lock_each(case, unlock_timeout):
            names = [f"order-{number}" for number in range(LOCKS)]
            for name in names:
                await (await case.start(Locks, name, unlock_timeout)).result()
            for name in names:
                await case.client.get_workflow_handle(f"mutex:cost:{name}").result()

        await lock_each(found[2], 600)
        before = await read_metrics(server)
        for case, unlock_timeout in zip(found, [600, None, 600], strict=True):
            await lock_each(case, unlock_timeout)
        during = await read_metrics(server) - before
    for title, case in zip(titles, found, strict=True):
        actions = case.actions(during)
        del actions["grpc_StartWorkflowExecution"]
        row(title, f"{sum(actions.values()) / LOCKS:.1f}", f"actions: {spelt_out(actions, LOCKS)}")
        listed = during.calls("ListWorkflowExecutions", case.namespace)
        row("", f"{listed / LOCKS:.1f}", "visibility calls")


async def hand_offs(count=100):
    print(f"A contended hand-off, mean of {count} workflows that lock once")
    for tuned in (True, False):
        async with cases(1, tuned=tuned) as (server, [case]):
            before = await read_metrics(server)
            handles = [await case.start(Locks, "r", 600) for _ in range(count)]
            await asyncio.gather(*(handle.result() for handle in handles))
            actions = case.actions(await read_metrics(server) - before)
        del actions["grpc_StartWorkflowExecution"]
        figure, parts = sum(actions.values()) / count, spelt_out(actions, count)
        row(f"{'tuned' if tuned else 'stock'} server", f"{figure:.1f}", f"actions: {parts}")


async def adding_members():
    print("One `temporal-threads pool add`, with its start-up")
    async with DevServer() as server:
        for count in (1, 500, 1000, 2000):
            names, began = [f"bot-{number}" for number in range(count)], time.monotonic()
            command = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "temporal_threads.cli", "pool", "add"),
                *(f"--address={server.address}", "cost", f"pool-{count}", *names),
                stdout=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.DEVNULL,
            )
            assert await command.wait() == 0
            row(f"{count:,} members", f"{time.monotonic() - began:.1f}", "s")


async def main():
    for part in (from_idle, hand_offs, noticing, adding_members, scripts_and_guards, waiting):
        await part()
