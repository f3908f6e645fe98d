"""Splitting a workflow task while it delivers a lock message, and filling the gap with events."""

import asyncio
import threading
from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio.worker import CustomSlotSupplier, FixedSizeSlotSupplier, SlotPermit, WorkerTuner

from temporal_threads import compat
from temporal_threads.locks.delivery import activity as delivery
from tests.support import MINUTE, until

TASK_TIMEOUT = timedelta(seconds=3)
"""A worker completes a task whose local activity is still running after 80% of this."""


async def _until_set(event):
    """Wait on any event loop, as a lock host has one of its own."""
    while not event.is_set():
        await asyncio.sleep(0.005)


class _OneTaskAtATime(CustomSlotSupplier):
    """Lets a worker poll for a workflow task only while it has none, and ``polls`` is set."""

    def __init__(self):
        self.polls = threading.Event()
        self.polls.set()
        self._free = asyncio.Semaphore()
        self._loop = None

    async def reserve_slot(self, ctx):
        self._loop = asyncio.get_running_loop()
        await self._free.acquire()
        await _until_set(self.polls)
        return SlotPermit()

    def try_reserve_slot(self, ctx):
        return None

    def mark_slot_used(self, ctx):
        pass

    def release_slot(self, ctx):
        self._loop.call_soon_threadsafe(self._free.release)


class TaskSplitter:
    """Holds up a delivery until its task has been completed, and then holds up the next task.

    The worker has to be made with ``worker_options``.
    """

    def __init__(self, monkeypatch):
        self._slots = _OneTaskAtATime()
        self._kind = None
        self._reached, self._may_leave = threading.Event(), threading.Event()
        real = delivery.deliver

        async def deliver(client, task_queue, message, *args):
            if self._kind and message.HasField(self._kind):
                self._kind = None
                self._slots.polls.clear()
                self._reached.set()
                await _until_set(self._may_leave)
            await real(client, task_queue, message, *args)

        monkeypatch.setattr(delivery, "deliver", deliver)
        monkeypatch.setattr(compat, "local_activity_timeout", lambda: MINUTE)

    @property
    def worker_options(self):
        others = FixedSizeSlotSupplier(10)
        tuner = WorkerTuner.create_composite(
            workflow_supplier=self._slots,
            activity_supplier=others,
            local_activity_supplier=others,
            nexus_supplier=others,
        )
        return {"tuner": tuner, "max_cached_workflows": 0}

    def hold_next(self, kind):
        """Hold up the next delivery of this kind of message, such as "request"."""
        self._kind = kind

    @asynccontextmanager
    async def gap(self, handle):
        """Let the message leave, and run the block between the two halves of its task."""

        async def is_split():
            kinds = await kinds_of_events(handle)
            return kinds[-1] == "workflow_task_scheduled"

        try:
            await _until_set(self._reached)
            await until(is_split)
            self._may_leave.set()
            yield
            kinds = await kinds_of_events(handle)
            since = kinds[len(kinds) - kinds[::-1].index("workflow_task_scheduled") :]
            assert since
            assert "workflow_task_started" not in since
        finally:
            self._may_leave.set()
            self._slots.polls.set()


async def kinds_of_events(handle):
    history = await handle.fetch_history()
    return [e.WhichOneof("attributes").removesuffix("_event_attributes") for e in history.events]
