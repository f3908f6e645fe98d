"""A ``map_reduce`` with dead letters, and a worker process for it that a test will kill.

The worker is told a state. When it gets there, it says so and freezes.
"""

import asyncio
import operator
import os
import signal
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.worker import (
    ActivityInboundInterceptor,
    Interceptor,
    Worker,
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)

from temporal_threads import (
    FailedItem,
    ThreadsPlugin,
    map_reduce,
    paged,
    per_batch,
    per_item,
    thread,
)
from temporal_threads.fanout.names import REMAINDER_SIGNAL
from temporal_threads.proto.fanout_pb2 import BatchRequest, Remainder
from temporal_threads.runtime import wire
from tests.fanout.scaled import LOW_LIMITS
from tests.fanout.support import FAN_OUT, numbers
from tests.support import LIGHT_RUNNER, until

COUNT = 400
FAILING = range(11, COUNT, 37)
FLAKY = range(5, COUNT, 43)
SLOW = range(100, 300, 90)
PATIENCE = timedelta(seconds=2)
INITIAL = -1

STATES = ["in a batch", "in on_failed", "starting a leader", "sending a subtotal", "after a merge"]
"""These are in an order in which a fan-out can reach them."""
_FATAL_STATES = []


def reach(state: str) -> None:
    if state in _FATAL_STATES:
        print(state, flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)


def lines_of(folder: str | Path, name: str) -> list[str]:
    return Path(folder, name).read_text().splitlines()


def _append(folder: str, name: str, line: object) -> None:
    with Path(folder, name).open("a") as file:
        file.write(f"{line}\n")


async def _process(n: int, folder: str) -> list[int]:
    async def overtaken():
        return str(n + 80) in lines_of(folder, "calls")

    is_first_call = str(n) not in lines_of(folder, "calls")
    _append(folder, "calls", n)
    if n == FAILING[0] + 1:
        # The batch has one result and one failure by now, and neither has been reported.
        reach("in a batch")
    if n in FAILING:
        raise ApplicationError(f"bad {n}", non_retryable=n % 2 == 1)
    if n in FLAKY and is_first_call:
        raise ApplicationError("once")
    if n in SLOW and is_first_call:
        # After a death, the fan-out may start nothing more until this item has ended.
        with suppress(TimeoutError):
            await asyncio.wait_for(until(overtaken), 4)
    return [n]


@per_item(combine=operator.add)
async def one_by_one(n: int, folder: str) -> list[int]:
    return await _process(n, folder)


@per_batch(combine=operator.add)
async def all_at_once(rows: list[int], folder: str) -> list[list[int]]:
    return [await _process(n, folder) for n in rows]


@activity.defn
async def store(failures: list[FailedItem[int]], folder: str) -> None:
    reach("in on_failed")
    for each in failures:
        _append(folder, "dead letters", f"{each.index} {each.item} {each.error.message}")


@thread
async def pipeline(kind: str, folder: str) -> list[int]:
    """Give every item that has been counted, as often as it has been."""
    return await map_reduce(
        one_by_one if kind == "per_item" else all_at_once,
        paged(numbers, COUNT, page_size=20),
        folder,
        initial=[INITIAL],
        on_failed=store,
        concurrency=4,
        batch_size=10,
        start_to_close_timeout=60,
        heartbeat_timeout=PATIENCE,
        retry_policy=RetryPolicy(timedelta(milliseconds=10), maximum_attempts=3),
    )


class _Watcher(Interceptor):
    """Notices the states that are not in the user's code."""

    def intercept_activity(self, next):
        return _ActivityWatcher(next)

    def workflow_interceptor_class(self, input):
        return _WorkflowWatcher


class _ActivityWatcher(ActivityInboundInterceptor):
    async def execute_activity(self, input):
        result = await super().execute_activity(input)
        is_work = activity.info().activity_type in ("one_by_one", "all_at_once")
        if is_work and wire.decode(input.args[0], BatchRequest).subtotals:
            reach("after a merge")
        return result


class _WorkflowWatcher(WorkflowInboundInterceptor):
    def init(self, outbound):
        super().init(_CommandWatcher(outbound))


class _CommandWatcher(WorkflowOutboundInterceptor):
    def _reach(self, state):
        if workflow.info().workflow_type == FAN_OUT and not workflow.unsafe.is_replaying():
            reach(state)

    async def start_child_workflow(self, input):
        self._reach("starting a leader")
        return await super().start_child_workflow(input)

    async def signal_external_workflow(self, input):
        is_remainder = input.signal == REMAINDER_SIGNAL.name
        if is_remainder and wire.decode(input.args[0], Remainder).subtotals:
            self._reach("sending a subtotal")
        await super().signal_external_workflow(input)


async def serve(address: str, task_queue: str, *fatal_states: str) -> None:
    _FATAL_STATES.extend(fatal_states)
    plugin = ThreadsPlugin(host_locks=False, limits=LOW_LIMITS)
    async with Worker(
        await Client.connect(address, plugins=[plugin]),
        task_queue=task_queue,
        workflows=[pipeline.workflow],
        activities=[numbers, store, one_by_one.activity, all_at_once.activity],
        interceptors=[_Watcher()],
        workflow_runner=LIGHT_RUNNER,
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    ):
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    from tests.fanout import doomed_pipeline

    asyncio.run(doomed_pipeline.serve(*sys.argv[1:]))
