"""The critical section, as activities and scripts run it."""

import asyncio
import json
import os
import time
import uuid
from collections import deque
from contextlib import asynccontextmanager

from temporalio import activity

_TICK = 0.05
_CLEAN_UP_SECONDS = 0.3


class Stalls:
    """Notices when this process stands still, be it stopped or starved."""

    def __init__(self):
        self._ticked = time.monotonic()
        self._recent = deque(maxlen=100)

    async def watch(self):
        while True:
            await asyncio.sleep(_TICK)
            self._tick()

    def longest_since(self, moment):
        self._tick()
        return max((length for ended, length in self._recent if ended >= moment), default=0)

    def _tick(self):
        now = time.monotonic()
        if now - self._ticked > 4 * _TICK:
            self._recent.append((now, now - self._ticked))
        self._ticked = now


class Visitor:
    def __init__(self, port):
        self._port = port
        self.stalls = Stalls()

    @activity.defn(name="append")
    async def append_in_activity(self, fields: dict) -> str:
        return await self.append(fields, None if activity.info().is_local else activity.heartbeat)

    async def append(self, fields, heartbeat=None):
        """Read, sleep and write back. Gives the section's ID."""
        async with self._connection() as say:
            entered = time.monotonic()
            # A process can also stop between the last look at its lease and this line.
            since = entered - 1
            fields = {**fields, "id": uuid.uuid4().hex, "pid": os.getpid(), "entered": entered}
            try:
                answer = await say(enter={**fields, "stall": self.stalls.longest_since(since)})
                until = entered + answer.get("sleep", 0.005)
                while (left := until - time.monotonic()) > 0:
                    await asyncio.sleep(min(left, 0.2))
                    if heartbeat and answer.get("heartbeat"):
                        heartbeat()
                if fields["permits"] == 1:
                    await say(append_after=answer["head"])
            except asyncio.CancelledError:
                # Real work does not stop at once either.
                await asyncio.sleep(_CLEAN_UP_SECONDS)
                raise
            finally:
                await say(left=time.monotonic(), stall=self.stalls.longest_since(since))
        return fields["id"]

    async def vouch_for(self, section_id):
        async with self._connection() as say:
            await say(undisturbed=section_id)

    @asynccontextmanager
    async def _connection(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)

        async def say(**message):
            writer.write(json.dumps(message).encode() + b"\n")
            return json.loads(await reader.readline())

        try:
            yield say
        finally:
            writer.close()
