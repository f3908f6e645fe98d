"""Running an activity of a fan-out that has a rate limit: first its tokens, and then its items.

Nobody knows how long the wait will be, so the workflow gives such an activity no start-to-close
timeout to speak of. The worker heartbeats for it, and enforces that timeout from the grant.

The activity completes with a ``BatchResult`` even if it is an ordinary one. That tells the workflow
how long it waited, and shows that its worker has paced it.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError
from temporalio.worker import ExecuteActivityInput, WorkerConfig

from temporal_threads import compat
from temporal_threads.compat import os_threads
from temporal_threads.errors import FanOutError
from temporal_threads.fanout import values
from temporal_threads.fanout.activity.batch import items_of
from temporal_threads.fanout.activity.fresh_start import execute_while_fresh
from temporal_threads.fanout.activity.heartbeat import AutoHeartbeat
from temporal_threads.fanout.activity.item_timeout import ItemTimeout
from temporal_threads.fanout.activity.tokens import HandBack, TokenWaiter
from temporal_threads.fanout.names import VERSION
from temporal_threads.fanout.retries import retry_policy
from temporal_threads.fanout.sizes import too_large
from temporal_threads.proto.fanout_pb2 import ActivityRole, BatchRequest, BatchResult
from temporal_threads.runtime import wire

Execute = Callable[[ExecuteActivityInput], Awaitable[object]]


class WorkerPacing:
    """What the paced activities of one worker share. ``client`` gives one with its plugin."""

    def __init__(self, client: Callable[[], Client], config: Callable[[], WorkerConfig]) -> None:
        self.client = client
        self.config = config
        self._seats: dict[tuple[bytes, bytes], asyncio.Semaphore] = {}

    def seats(self, input: ExecuteActivityInput, role: ActivityRole) -> asyncio.Semaphore:
        """Give the semaphore that keeps more activities from taking tokens than can start."""
        size = input.executor and os_threads.pool_size(input.executor)
        if not size:
            return asyncio.Semaphore(sys.maxsize)
        # Each limit has its own, so that those who wait for a slow one hold up no others.
        key = role.pacing.rate.namespace, role.pacing.rate.name
        return self._seats.setdefault(key, asyncio.Semaphore(size))


class PacedAttempt:
    """One attempt of a paced activity. ``cancel`` cancels it as a request from the server would."""

    def __init__(
        self,
        input: ExecuteActivityInput,
        role: ActivityRole,
        worker: WorkerPacing,
        heartbeat: AutoHeartbeat,
        cancel: Callable[[], None],
    ) -> None:
        self._role = role
        pacing = self._pacing = role.pacing
        self._worker = worker
        self._heartbeat = heartbeat
        self._info = activity.info()
        self._request: BatchRequest | None = None
        if role.kind == ActivityRole.BATCH:
            request = self._request = wire.decode(input.args[0], BatchRequest)
            if request.rate_limited and not pacing.per_batch:
                pacing.tokens = 1
            request.has_tokens = True
            input = replace(input, args=[wire.encode(request)])
        self._input = input
        self._checkpoint = b""
        if details := self._info.heartbeat_details:
            self._checkpoint = values.pack_all(activity.payload_converter(), details)
        # The workflow cannot give a checkpoint to an ordinary activity, nor a large one to any.
        room = self._request.outcome_bytes if self._request else 0
        self._can_move = len(self._checkpoint) <= room
        seats = worker.seats(input, role)
        self._waiter = TokenWaiter(pacing, worker.client, seats, can_move=self._can_move)
        self._timeout = ItemTimeout(heartbeat, cancel, is_sync=input.executor is not None)

    @property
    def granted_at(self) -> float | None:
        return self._waiter.granted_at

    async def run(self, execute: Execute) -> RawValue:
        """Wait for the tokens, call ``execute``, and give the activity's ``BatchResult``."""
        may_be_retried = self._request is None or self._request.alone
        try:
            result = await self._run(execute)
            may_be_retried = False
        except HandBack:
            result = self._hand_back()
            may_be_retried = False
        finally:
            is_ending = activity.is_cancelled() and not self._timeout.has_passed
            await self._waiter.close(may_be_retried=may_be_retried and not is_ending)
        result.waited_seconds = self._waiter.held_back
        return wire.encode(result)

    async def _run(self, execute: Execute) -> BatchResult:
        await self._take_tokens()
        # An ordinary activity with a heartbeat timeout of the user's has to keep that itself.
        beats = self._request is None and not self._pacing.item.heartbeat_seconds
        try:
            with self._heartbeat.beating() if beats else nullcontext():
                returned = await execute_while_fresh(
                    self._input, execute, self._take_tokens, self._worker.config()
                )
        except BaseException as error:
            if compat.asks_to_complete_async(error):
                raise FanOutError(
                    f"{self._info.activity_type}() cannot complete asynchronously in a fan-out "
                    "with rate=: leave that out, and take the tokens in the activity",
                    non_retryable=True,
                ) from None
            if not self._timeout.has_passed:
                raise
        else:
            # The server would discard a late result, but a batch's earlier items were in time.
            if not self._timeout.has_passed or (self._request and not self._request.alone):
                return self._as_batch_result(returned)
        finally:
            self._timeout.stop()
        raise self._timeout.error()

    async def _take_tokens(self) -> None:
        self._timeout.stop()
        with self._heartbeat.beating():
            await self._waiter.wait()
        self._heartbeat.beat()
        self._heartbeat.shown_info = self._item_info()
        self._timeout.start(self._pacing.timeout_seconds)

    def _item_info(self) -> activity.Info:
        """Describe the activity as if it had started at its grant, with the user's options."""
        info, item = self._info, self._pacing.item
        info = replace(
            info,
            started_time=info.started_time + timedelta(seconds=self._waiter.seconds),
            start_to_close_timeout=timedelta(seconds=self._pacing.timeout_seconds),
        )
        if self._request is not None:
            return info
        return replace(
            info,
            attempt=self._pacing.earlier_attempts + info.attempt,
            heartbeat_timeout=info.heartbeat_timeout if item.heartbeat_seconds else None,
            retry_policy=retry_policy(item.retry, attempts_used=0),
        )

    def _as_batch_result(self, returned: object) -> BatchResult:
        if self._request is not None:
            return wire.decode(returned, BatchResult)
        result = BatchResult(version=VERSION, ran=1)
        if max_size := self._role.value_bytes:
            value = values.serialize(activity.payload_converter(), returned)
            if len(value) > max_size:
                raise too_large(f"the result of {self._info.activity_type}()", len(value), max_size)
            result.results = values.pack([value])
        return result

    def _hand_back(self) -> BatchResult:
        """Give the result that has the workflow start the items again, at no cost to them."""
        info, request = self._info, self._request
        result = BatchResult(version=VERSION, handed_back_attempt=info.attempt)
        if info.attempt > 1:
            result.seconds = (info.started_time - info.scheduled_time).total_seconds()
        is_last = info.retry_policy and info.retry_policy.maximum_attempts == info.attempt
        if request is not None and self._checkpoint and self._can_move:
            result.checkpoints = values.pack([self._checkpoint], items_of(request)[0])
        elif not (self._can_move or is_last):
            # Only the server can give this item its checkpoint, which is worth an attempt.
            raise ApplicationError(
                "the worker shut down while the item waited for its token", type="WorkerShutdown"
            )
        return result
