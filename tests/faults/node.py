"""One of the processes that the nemesis works on: a worker, or a script that takes locks itself.

SIGTERM asks it to finish. SIGUSR1 makes it fail some of its next workflow tasks.
"""

import argparse
import asyncio
import logging
import math
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import count
from random import Random

from temporalio.client import Client
from temporalio.service import RPCError
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from temporal_threads import Limits, ThreadsPlugin
from temporal_threads.runtime.tuning import Tuning
from tests.faults.entity import Entity
from tests.faults.job import ACTIVITIES, WORKFLOWS
from tests.faults.plants import PLANTS
from tests.faults.rates import Taker, take_in_script, use_tokens
from tests.faults.section import Visitor
from tests.faults.ways import (
    BLOCKING,
    CARRIED,
    DIRECT,
    FROM_HANDLER,
    FROM_TASK,
    SCRIPT,
    SUBPROCESS,
    TO_THREAD,
    WAYS,
)
from tests.faults.workload import TARGETS, TASK_QUEUE, Round
from tests.sabotage import failing_tasks

BUG = "Workflow code raised"
# The detector's own error, or the one that it throws into the workflow's code.
_DEADLOCK = re.compile("TMPRL1101|_InterruptDeadlockError")
LIMITS = Limits(signals=200)
"""A lock rolls over after half of these."""


async def work(client, stop):
    restrictions = SandboxRestrictions.default.with_passthrough_modules("tests")
    async with Worker(
        client,
        task_queue=TASK_QUEUE,
        workflows=[*WORKFLOWS, Entity, Taker],
        activities=[*ACTIVITIES, use_tokens],
        activity_executor=ThreadPoolExecutor(100),
        workflow_runner=SandboxedWorkflowRunner(restrictions=restrictions),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        max_heartbeat_throttle_interval=timedelta(milliseconds=200),
    ):
        await stop.wait()


async def script(client, visitor, stop, random, ways):
    async def append(round, fields):
        fields = {**fields, "hold": round.way.hold, "via": SCRIPT}
        # A section that blocked the event loop would pass for a stall, so these use a thread.
        if round.way.via in (BLOCKING, SUBPROCESS, TO_THREAD):
            return await asyncio.to_thread(visitor.append_blocking, {**fields, "start": TO_THREAD})
        return await visitor.append({**fields, "start": DIRECT})

    for number in count():
        if stop.is_set():
            return
        round = Round.draw(random, random.choice(TARGETS), set(ways) - {FROM_HANDLER, CARRIED})
        try:
            holding = _holding(round, client)
            section = await round.play(f"{os.getpid()}/{number}", holding, partial(append, round))
        except RPCError as error:
            # Like any call to a server that is down, asking for a lock can fail.
            logging.warning("Could not ask: %r", error)
            continue
        if section:
            await visitor.vouch_for(section)


@asynccontextmanager
async def _handed_on(holding):
    """The loss of a lease that another task took cancels only a task that has entered it."""
    async with holding as lease, lease:
        yield lease


def _holding(round, client):
    holding = round.holding(client)
    return _handed_on(holding) if round.way.hold == FROM_TASK else holding


def mark_bugs(record):
    """A pause trips the deadlock detector. Nothing else may fail an activation."""
    error = record.exc_info[1] if record.exc_info else None
    if "Failed activation" in str(record.msg) and not _DEADLOCK.search(repr(error)):
        logging.error("%s %r", BUG, error)
    return True


def tuning_for(role):
    """The same mechanisms with shorter waits, so that more happens in a minute."""
    tuning = Tuning(
        heartbeat_timeout_seconds=4,
        first_repeat_seconds=5,
        loan_term_seconds=5,
        loan_repeat_seconds=1,
    )
    # A saturated machine looks like a paced server, and waking would only add to its load.
    return replace(tuning, paced_round_trip_seconds=math.inf) if role == "worker" else tuning


async def connect(address, role):
    plugin = ThreadsPlugin(limits=LIMITS, tuning=tuning_for(role))
    while True:
        try:
            return await Client.connect(address, plugins=[plugin])
        except RuntimeError:
            await asyncio.sleep(0.1)


async def main(options):
    random, stop, to_fail = Random(options.seed), asyncio.Event(), []
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGUSR1, lambda: to_fail.extend([True, False, False] * 4))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM, signal.SIGUSR1])

    async def should_fail(workflow_id, jobs):
        return bool(to_fail) and to_fail.pop(random.randrange(len(to_fail)))

    visitor = Visitor.here = Visitor(options.store)
    watch = asyncio.create_task(visitor.stalls.watch())
    client = await connect(options.address, options.role)
    with failing_tasks(should_fail):
        if options.role == "worker":
            await work(client, stop)
        else:
            await asyncio.gather(
                script(client, visitor, stop, Random(options.seed), options.ways),
                take_in_script(client, stop, options.seed),
            )
    watch.cancel()


def start():
    parser = argparse.ArgumentParser()
    parser.add_argument("role", choices=["worker", "script"])
    parser.add_argument("--address", required=True)
    parser.add_argument("--store", type=int, required=True)
    parser.add_argument("--seed", required=True)
    parser.add_argument("--plant", choices=PLANTS)
    parser.add_argument("--ways", nargs="+", choices=WAYS, required=True)
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(name)s %(message)s")
    logging.getLogger("temporalio.worker._workflow_instance").addFilter(mark_bugs)
    if options.plant:
        PLANTS[options.plant]().start()
    asyncio.run(main(options))
