"""The fault run's rate limit: its callers, the faults that are aimed at it, and its check.

A caller writes each grant that it goes on with to its process's log, which outlasts a kill.
"""

import asyncio
import logging
import re
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from itertools import count
from random import Random

from temporalio import activity, workflow
from temporalio.client import WorkflowFailureError
from temporalio.service import RPCError

from temporal_threads import LockTimeoutError, RateLimit
from temporal_threads.locks.protocol import Address
from temporal_threads.runtime.waker import WAKE_SIGNAL
from tests.faults.workload import NAMESPACE
from tests.locks.rate_windows import worst_excess
from tests.resets import completed_tasks, reset_to

TERMS = {"rate": 4, "burst": 6}
LOCK_ID = Address("rate", NAMESPACE, "api").lock_id

_TAKES_PER_WORKFLOW = 8
_FAULT_SECONDS = 4
"""The mean time between two of the faults below."""
_GRANT = re.compile(r"Tokens for (\S+): (\d+) at (\d+)$", re.M)


async def _take(random, client=None):
    """Give the count and the time of a grant, or None."""
    limit = RateLimit(NAMESPACE, "api", **TERMS, client=client)
    with suppress(LockTimeoutError):
        taken = await limit.take(
            random.choice([1, 1, 1, 2, 5]),
            priority=random.choice([3, 3, 3, 2]),
            wait_timeout=random.choice([None, None, None, 0, 0.5]),
        )
        return [taken.count, round(taken.granted_at.timestamp() * 1000)]


@activity.defn
async def use_tokens(caller: str, grant: list[int]) -> None:
    logging.warning("Tokens for %s: %d at %d", caller, *grant)


@workflow.defn
class Taker:
    @workflow.run
    async def run(self, takes: int) -> None:
        for number in range(takes):
            if grant := await _take(workflow.random()):
                await workflow.execute_activity(
                    use_tokens,
                    args=[f"{workflow.info().workflow_id}/{number}", grant],
                    start_to_close_timeout=timedelta(seconds=2),
                )


async def take_in_script(client, stop, seed):
    random = Random(seed)
    for number in count():
        if stop.is_set():
            return
        if grant := await _take(random, client):
            await use_tokens(f"{seed}/{number}", grant)
        await asyncio.sleep(random.random())


class RateRun:
    """Keeps the rate limit busy and under faults. The nemesis's own faults hit its callers too."""

    def __init__(self, cluster, plan):
        self._cluster, self._plan = cluster, plan
        self.counts = Counter()
        self._failures = []
        self._takers = set()
        self._ended = set()

    async def play(self, start, is_calm, unfinished):
        """``start`` starts a workflow, and adds its name to ``unfinished``."""

        async def run_takers(lane):
            for number in count():
                name = f"taker-{lane}-{number}"
                taker = await start(name, Taker.run, _TAKES_PER_WORKFLOW)
                self._takers.add(name)
                await self._wait_for(taker)
                self._takers.remove(name)
                unfinished.remove(name)
                if is_calm():
                    return

        async with asyncio.TaskGroup() as tasks:
            for lane in range(self._plan.takers):
                tasks.create_task(run_takers(lane))
            random = Random(f"{self._plan.seed}/rate")
            faults = [self._terminate, self._reset, self._roll_over, self._end_taker]
            while self._plan.takers and not is_calm():
                await asyncio.sleep(random.uniform(0, 2 * _FAULT_SECONDS))
                faults.append(fault := faults.pop(0))
                with suppress(RPCError, IndexError):
                    await fault(self._cluster.client.get_workflow_handle(LOCK_ID), random)
                    self.counts[fault.__name__.strip("_").replace("_", " ")] += 1

    def violations(self):
        logs = (node.log.read_text(errors="replace") for node in self._cluster.nodes)
        # An activity that is retried writes the same line again.
        lines = {line for log in logs for line in _GRANT.findall(log)}
        grants = [(int(at_ms), int(tokens)) for _, tokens, at_ms in lines]
        self.counts["grants"] = len(grants)
        if (excess := worst_excess(grants, **TERMS)) > 0:
            return [*self._failures, f"a window has {float(excess):g} tokens too many"]
        return self._failures

    async def _wait_for(self, taker):
        while True:
            try:
                return await taker.result()
            except RPCError:
                await asyncio.sleep(0.2)
            except WorkflowFailureError as failure:
                if taker.id not in self._ended:
                    self._failures.append(f"{taker.id} failed: {failure.cause!r}")
                return

    async def _terminate(self, limit, random):
        await limit.terminate()

    async def _reset(self, limit, random):
        history = await limit.fetch_history()
        task = random.choice(completed_tasks(history.events))
        await reset_to(self._cluster.client, LOCK_ID, task, history.run_id)

    async def _roll_over(self, limit, random):
        before = (await limit.describe()).run_id
        while (await limit.describe()).run_id == before:
            await asyncio.gather(*(limit.signal(WAKE_SIGNAL) for _ in range(10)))

    async def _end_taker(self, limit, random):
        self._ended.add(name := random.choice(sorted(self._takers)))
        taker = self._cluster.client.get_workflow_handle(name)
        await random.choice([taker.cancel, taker.terminate])()
