"""Telling a lock that activities under one of its leases still run, on the background loop."""

from __future__ import annotations

import asyncio
import logging
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError

from temporal_threads.client.lookup import describe, is_missing_workflow
from temporal_threads.locks.delivery.client import deliver
from temporal_threads.locks.delivery.messages import delivery_of
from temporal_threads.locks.protocol import REPORT_SIGNAL, VERSION, Address, encode
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.proto.locks_pb2 import Release, Report
from temporal_threads.runtime.text import clip

logger = logging.getLogger(__name__)

# However short the grace period, a busy worker must not be mistaken for a dead one.
_MIN_TERM_MS = 3_000
_RENEWALS_PER_TERM = 4
# Most activities stop within this time of their cancel, and then need no report.
_MAX_FIRST_DELAY_SECONDS = 0.25
_FIRST_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 1.0
_SEND_TIMEOUT_SECONDS = 5.0


class WorkReporter:
    """Keeps one report alive for all the attempts in this process that one lease has to wait for.

    It withdraws the report when the last of them has stopped, and is then finished.
    """

    _active: ClassVar[dict[tuple[object, ...], WorkReporter]] = {}

    def __init__(
        self, client: Callable[[], Client], lease: Leases.LeaseRef, key: tuple[object, ...]
    ) -> None:
        self.has_reported = False
        """Whether the server has taken a report, or there is no lock that could want one."""
        self._client = client
        self._lease = lease
        self._key = key
        self._name = uuid.uuid4().hex
        self._activity_types: Counter[str] = Counter()
        self._all_stopped = asyncio.Event()
        self._has_logged = False
        self._task = asyncio.create_task(self._run())

    @classmethod
    def join(
        cls, client: Callable[[], Client], lease: Leases.LeaseRef, activity_type: str
    ) -> WorkReporter:
        """Have an attempt reported until ``leave`` is called for it, by the present ``client``."""
        connection = (asyncio.get_running_loop(), client().service_client, client().namespace)
        key = (*connection, lease.lock_id, lease.id, lease.run_id)
        if key not in cls._active:
            cls._active[key] = cls(client, lease, key)
        cls._active[key]._activity_types[activity_type] += 1
        return cls._active[key]

    async def leave(self, activity_type: str) -> None:
        """Note that an attempt has stopped. If it was the last, wait for the withdrawal."""
        self._activity_types -= Counter([activity_type])
        if not self._activity_types:
            del self._active[self._key]
            self._all_stopped.set()
            await self._task

    async def _run(self) -> None:
        term_ms = max(self._lease.grace_ms, _MIN_TERM_MS)
        if await self._stops_within(min(self._lease.grace_ms / 8000, _MAX_FIRST_DELAY_SECONDS)):
            return
        retry_pause = _FIRST_RETRY_SECONDS
        while True:
            sent = await self._try_send(Report(what=self._description(), lasts_ms=term_ms))
            self.has_reported |= sent
            pause = term_ms / 1000 / _RENEWALS_PER_TERM if sent else retry_pause
            retry_pause = _FIRST_RETRY_SECONDS if sent else min(pause * 2, _MAX_RETRY_SECONDS)
            if await self._stops_within(pause):
                break
        # If this is lost, the report lapses.
        await self._try_send(Report(stopped=True))

    async def _stops_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._all_stopped.wait()
        return self._all_stopped.is_set()

    def _description(self) -> str:
        count, names = self._activity_types.total(), clip(", ".join(self._activity_types))
        what = f"activity {names}" if count == 1 else f"{count} activities ({names})"
        return f"{what} on {clip(self._client().identity)}"

    async def _try_send(self, report: Report) -> bool:
        report.version, report.reporter = VERSION, self._name
        report.id, report.run_id = self._lease.id, self._lease.request_run_id or self._lease.run_id
        try:
            async with asyncio.timeout(_SEND_TIMEOUT_SECONDS):
                await self._send(report)
        except Exception as error:
            if not self._has_logged:
                self._has_logged = True
                logger.warning("Cannot report work to lock %r: %r", self._lease.lock_id, error)
            return False
        return True

    async def _send(self, report: Report) -> None:
        client, lock_id = self._client(), self._lease.lock_id
        try:
            await client.get_workflow_handle(lock_id).signal(REPORT_SIGNAL, encode(report))
            return
        except RPCError as error:
            if not is_missing_workflow(error):
                raise
        # A lock that completed had no holder. Any other needs a successor, to hear the report.
        run = await describe(client, lock_id)
        if run is not None and run.status != WorkflowExecutionStatus.COMPLETED:
            delivery = delivery_of(Address.of(lock_id, None), Release(), lock_id)
            delivery.report.CopyFrom(report)
            await deliver(client, run.task_queue, delivery)
