"""Sending a process's requests to a rate limit, by an update."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable

from temporalio.client import (
    Client,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads.client.lookup import is_missing_workflow, refuses_credentials
from temporal_threads.locks import protocol
from temporal_threads.locks.delivery.client import deliver
from temporal_threads.locks.delivery.messages import delivery_of
from temporal_threads.locks.delivery.other_queues import OtherQueues
from temporal_threads.locks.protocol import LAB_VERSION, Address
from temporal_threads.locks.tokens import cannot_take
from temporal_threads.proto.locks_pb2 import Release, TakeAnswers, Takes
from temporal_threads.runtime import wire
from temporal_threads.runtime.tuning import Tuning

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_PERMANENT = (RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.UNIMPLEMENTED, RPCStatusCode.NOT_FOUND)
# The server fails an accepted update in this way if its workflow closes first.
_RUN_CLOSED = "AcceptedUpdateCompletedWorkflow"


class TakeSender:
    """Makes the updates for one rate limit, and starts it on ``task_queue`` if need be."""

    def __init__(
        self, client: Callable[[], Client], address: Address, task_queue: str, tuning: Tuning
    ) -> None:
        self._client = client
        self._address = address
        self._task_queue = task_queue
        self._tuning = tuning
        self._has_warned = False

    async def send(self, takes: Takes) -> TakeAnswers | None:
        """Make one attempt. Give None if the messages have to be sent again, which is harmless."""
        try:
            return await self._update_or_start(takes)
        except RPCError as error:
            if error.status in _PERMANENT or refuses_credentials(error):
                raise
            if error.status == RPCStatusCode.UNAVAILABLE:
                self._warn(str(error))
        except WorkflowUpdateFailedError as failure:
            if not (
                isinstance(failure.cause, ApplicationError) and failure.cause.type == _RUN_CLOSED
            ):
                raise cannot_take(self._address, str(failure.cause)) from failure
        await asyncio.sleep(_RETRY_SECONDS)
        return None

    async def _update_or_start(self, takes: Takes) -> TakeAnswers | None:
        client, lock_id = self._client(), self._address.lock_id
        update = asyncio.create_task(
            client.get_workflow_handle(lock_id).execute_update(
                protocol.TAKE_UPDATE, protocol.encode(takes), result_type=RawValue
            )
        )
        try:
            if not (await asyncio.wait([update], timeout=self._tuning.server_patience_seconds))[0]:
                await self._explain_silence(client)
            return wire.decode(await asyncio.shield(update), TakeAnswers)
        except WorkflowUpdateRPCTimeoutOrCancelledError:
            return None
        except RPCError as error:
            if not is_missing_workflow(error):
                raise
        finally:
            # temporalio turns this cancel into an error of its own, which nobody is left to read.
            update.add_done_callback(lambda done: done.cancelled() or done.exception())
            update.cancel()
        # A release that names no request only starts the run, linked to the one before it.
        nothing = delivery_of(self._address, Release(version=LAB_VERSION))
        await deliver(client, self._task_queue, nothing)
        return None

    async def _explain_silence(self, client: Client) -> None:
        other_queues = OtherQueues(self._task_queue, self._tuning)
        if refusal := await other_queues.refusal(client, self._address.lock_id, math.inf):
            raise cannot_take(self._address, refusal)
        self._warn(
            f"it needs a worker with this version of temporal-threads, or a later one, on the lock "
            f"task queue {self._task_queue!r}"
        )

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The rate limit %r does not answer yet: %s", self._address.lock_id, cause
            )
