"""What a program's ``play`` steers its workflows with."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from temporalio import activity
from temporalio.client import WorkflowFailureError
from temporalio.common import RawValue

from temporal_threads.client.lookup import plain_client
from temporal_threads.locks.status.query import query_state
from tests.resets import reset_after


class Stage:
    def __init__(self, harness):
        self.harness = harness
        self.client = harness.client
        self._reached = defaultdict(asyncio.Event)
        self._opened = defaultdict(asyncio.Event)

    @activity.defn(dynamic=True)
    async def step(self, args: Sequence[RawValue]) -> str:
        name = activity.info().activity_type
        self._reached[name].set()
        while name.startswith("gate") and not self._opened[name].is_set():
            # Only a heartbeat learns of a cancel.
            activity.heartbeat()
            with suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await self._opened[name].wait()
        return name

    async def reached(self, *names):
        for name in names:
            await self._reached[name].wait()

    def open(self, name):
        self._opened[name].set()

    async def start(self, root, *args, id="main"):
        """``root`` is a workflow class or a ``@thread`` function."""
        return await self.harness.start(getattr(root, "workflow", root).run, *args, id=id)

    async def run(self, root, *args, id="main"):
        return await (await self.start(root, *args, id=id)).result()

    async def failure(self, handle):
        try:
            result = await handle.result()
        except WorkflowFailureError as error:
            return error.cause
        raise AssertionError(f"{handle.id} did not fail, but returned {result!r}")

    async def reset(self, handle, after):
        """Reset to the first workflow task that follows an event of the kind ``after``.

        Returns a handle to the new run.
        """
        return await reset_after(self.client, handle, after)

    async def happened(self, handle, kind):
        """Wait until the run's history has an event of that kind, such as "timer_fired"."""
        while True:
            events = (await handle.fetch_history()).events
            if any(event.HasField(f"{kind}_event_attributes") for event in events):
                return
            await asyncio.sleep(0.02)

    def lock(self, lock_id):
        return plain_client(self.client).get_workflow_handle(lock_id)

    async def queued(self, lock_id, holders, waiters):
        while True:
            state = await query_state(plain_client(self.client), lock_id)
            if state and (len(state.holders), len(state.waiters)) == (holders, waiters):
                return state
            await asyncio.sleep(0.02)
