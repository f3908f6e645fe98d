"""The critical section, as activities and scripts run it."""

import asyncio
import json
import os
import socket
import subprocess
import threading
import time
import uuid
from collections import deque
from contextlib import asynccontextmanager, nullcontext
from typing import ClassVar

from temporalio import activity

from temporal_threads import per_item
from tests.faults.ways import READER, SUBPROCESS

_TICK = 0.05
_CLEAN_UP_SECONDS = 0.3
_USUAL_SECONDS = 0.005


class Stalls:
    """Notices when this process stands still, be it stopped or starved."""

    def __init__(self):
        self._ticked = time.monotonic()
        self._recent = deque(maxlen=100)
        self._lock = threading.Lock()

    async def watch(self):
        while True:
            await asyncio.sleep(_TICK)
            with self._lock:
                self._tick()

    def longest_since(self, moment):
        with self._lock:
            self._tick()
            return max((length for ended, length in self._recent if ended >= moment), default=0)

    def _tick(self):
        now = time.monotonic()
        if now - self._ticked > 4 * _TICK:
            self._recent.append((now, now - self._ticked))
        self._ticked = now


class Visitor:
    """Runs critical sections at the store, for one process."""

    here: ClassVar["Visitor"]
    """This process's, for its activities."""

    def __init__(self, port):
        self._port = port
        self.stalls = Stalls()

    async def append(self, fields, heartbeat=None):
        """Read, sleep and write back. Gives the section's ID."""
        async with self._connection() as say:
            fields = self._entering(fields)
            try:
                answer = await say(enter=fields)
                until = fields["entered"] + answer.get("sleep", _USUAL_SECONDS)
                while (left := until - time.monotonic()) > 0:
                    await asyncio.sleep(min(left, 0.2))
                    if heartbeat and answer.get("heartbeat"):
                        heartbeat()
                if _writes(fields):
                    await say(append_after=answer["head"])
            except asyncio.CancelledError:
                # Real work does not stop at once either.
                await asyncio.sleep(_CLEAN_UP_SECONDS)
                raise
            finally:
                await say(left=time.monotonic(), stall=self._stall_since(fields["entered"]))
        return fields["id"]

    def append_blocking(self, fields):
        """The same in a thread, which sleeps in one call that no cancel can interrupt."""
        with (
            # A cancel would land when that call returns, and keep the store from hearing of it.
            activity.shield_thread_cancel_exception() if activity.in_activity() else nullcontext(),
            socket.create_connection(("127.0.0.1", self._port)) as connection,
            connection.makefile("rb") as reader,
        ):

            def say(**message):
                connection.sendall(_line(message))
                return json.loads(reader.readline())

            fields = self._entering(fields)
            answer = say(enter=fields)
            seconds = answer.get("sleep", _USUAL_SECONDS)
            if fields["via"] == SUBPROCESS:
                subprocess.run(["sleep", str(seconds)], check=True)
            else:
                time.sleep(seconds)
            if _writes(fields):
                say(append_after=answer["head"])
            say(left=time.monotonic(), stall=self._stall_since(fields["entered"]))
        return fields["id"]

    def _entering(self, fields):
        entered = time.monotonic()
        return {
            **fields,
            "id": uuid.uuid4().hex,
            "pid": os.getpid(),
            "entered": entered,
            "stall": self._stall_since(entered),
            "runner_id": activity.info().workflow_id if activity.in_activity() else "",
        }

    def _stall_since(self, entered):
        # A process can also stop between the last look at its lease and the section's start.
        return self.stalls.longest_since(entered - 1)

    async def vouch_for(self, section_id):
        async with self._connection() as say:
            await say(undisturbed=section_id)

    @asynccontextmanager
    async def _connection(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)

        async def say(**message):
            writer.write(_line(message))
            return json.loads(await reader.readline())

        try:
            yield say
        finally:
            writer.close()


def _writes(fields):
    return fields["permits"] == 1 and fields["terms"] != READER


def _line(message):
    return json.dumps(message).encode() + b"\n"


@activity.defn
async def append(fields: dict) -> str:
    heartbeat = None if activity.info().is_local else activity.heartbeat
    return await Visitor.here.append(fields, heartbeat)


@activity.defn
def append_blocking(fields: dict) -> str:
    return Visitor.here.append_blocking(fields)


@activity.defn
async def append_in_thread(fields: dict) -> str:
    return await asyncio.to_thread(Visitor.here.append_blocking, fields)


@per_item
async def append_item(fields: dict) -> str:
    return await Visitor.here.append(fields)
