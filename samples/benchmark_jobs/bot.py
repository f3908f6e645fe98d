"""A bot: a machine's worker, with a task queue of its own."""

import asyncio
import json
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import timedelta
from pathlib import Path

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from temporal_threads import ResourcePool, ThreadsPlugin

from . import membership
from .job import Rejoin
from .model import (
    COMMAND_FAILED,
    LOCK_NAMESPACE,
    REJOIN,
    TIME_PAIR,
    Order,
    Pair,
    Run,
    task_queue_of,
)

HEARTBEAT = timedelta(seconds=1)
QUOTED_BYTES = 2_000
REASON_CHARACTERS = 120


class Bot:
    """``client`` has no ``ThreadsPlugin``: with one, the bot would serve locks while it times."""

    def __init__(
        self,
        client: Client,
        name: str,
        *,
        pool: str = "bots",
        labels: Mapping[str, str] | None = None,
        journal: Path | None = None,
        clean_up: Sequence[str] = (),
    ) -> None:
        self._client = client
        self._name = name
        self._pool = ResourcePool(LOCK_NAMESPACE, pool, client=client)
        self._labels = labels
        self._journal = journal
        self._clean_up_command = list(clean_up)
        # The process before this one may have been killed in the middle of a pair.
        self._is_clean = False

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Be in the pool during the block. A pair that is running at its end is timed elsewhere."""
        async with Worker(
            self._client,
            task_queue=task_queue_of(self._name),
            workflows=[Rejoin],
            activities=[self.time_pair, self.join],
            # It stops an activity whose lease has ended, even if the job's worker is down.
            plugins=[ThreadsPlugin(host_locks=False)],
            max_heartbeat_throttle_interval=HEARTBEAT,
        ):
            await self.join()
            try:
                yield
            finally:
                async with self._serving_locks():
                    await membership.leave(self._pool, self._name)

    @activity.defn(name=REJOIN)
    async def join(self) -> None:
        async with self._serving_locks():
            await membership.join(self._pool, self._name, self._labels)

    def _serving_locks(self) -> AbstractAsyncContextManager[None]:
        """If no job runs, nobody else serves the pool, and its status is slow to come."""
        return ThreadsPlugin().serve_locks(self._client, briefly=True)

    @activity.defn(name=TIME_PAIR)
    async def time_pair(self, order: Order) -> Pair:
        """The second run finds warm caches and a warm processor, so the two take turns."""
        was_clean, self._is_clean = self._is_clean, False
        if self._clean_up_command and (order.clean_up or not was_clean):
            await self._clean_up(order.job.timeout)
        runs = {}
        for side in "ab" if order.number % 2 else "ba":
            self._record(order, side, "start")
            try:
                runs[side] = await time_command(getattr(order.job, side), order.job.timeout)
            finally:
                self._record(order, side, "end")
        self._is_clean = True
        return Pair(order.number, self._name, runs["a"], runs["b"])

    async def _clean_up(self, timeout: float) -> None:
        """A bot that cannot clean up drains itself, until an operator has looked at it."""
        try:
            await time_command(self._clean_up_command, timeout)
        except ApplicationError as error:
            reason = f"its clean-up failed: {error.message}"
            await membership.drain(
                self._pool, self._name, by=self._name, reason=reason[:REASON_CHARACTERS]
            )
            # This is no fault of the job's, which tries another bot.
            raise ApplicationError(f"{self._name} is drained, as {reason}") from None

    def _record(self, order: Order, side: str, event: str) -> None:
        if self._journal is not None:
            entry = {"job": order.job.name, "pair": order.number, "side": side, "event": event}
            with self._journal.open("a") as journal:
                print(json.dumps({"time": time.time(), "bot": self._name, **entry}), file=journal)


async def time_command(words: list[str], timeout: float) -> Run:
    """However this ends, nothing that the command started is left to disturb the next."""
    # This kills its process group once its input closes, which happens even if the bot is killed.
    guard = subprocess.Popen(
        ["/bin/sh", "-c", "read -r _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
    )
    with guard, tempfile.TemporaryFile() as errors:
        started, began = time.time(), time.perf_counter()
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                process_group=guard.pid,
            )
        except OSError as error:
            raise failure(words, f"cannot be run: {error.strerror}") from None
        # Timed on a thread, so that whatever the event loop is doing does not count.
        ended = asyncio.ensure_future(
            asyncio.to_thread(lambda: (process.wait(), time.perf_counter()))
        )
        try:
            while not ended.done():
                left = began + timeout - time.perf_counter()
                if left <= 0:
                    raise failure(words, f"ran for more than {timeout:g} s")
                # A cancel reaches an activity in the answer to a heartbeat.
                activity.heartbeat()
                await asyncio.wait([ended], timeout=min(left, HEARTBEAT.total_seconds()))
        finally:
            process.kill()
            await asyncio.wait([ended])
        status, at = ended.result()
        if status:
            errors.seek(max(errors.tell() - QUOTED_BYTES, 0))
            said = errors.read().decode(errors="replace").strip()
            raise failure(words, f"exited with status {status}" + (f": {said}" if said else ""))
    return Run(started, at - began)


def failure(words: list[str], what: str) -> ApplicationError:
    return ApplicationError(f"{words[0]} {what}", type=COMMAND_FAILED, non_retryable=True)
