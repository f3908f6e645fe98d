"""The shared resource: registers that check fencing tokens, and a record of who was inside when.

It lives in the process that runs the test, which no fault touches. A register holds the head of a
linked list, and an append is a read, a sleep and a blind write. So if the store accepts two
appends that overlap, one of them drops out of the list.
"""

import asyncio
import json
import math
import time
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from tests.faults.settings import Setting
from tests.faults.ways import SCRIPT

_CLOCK_ERROR_SECONDS = 0.1


@dataclass
class Section:
    """One stay in a critical section. The times are its own, on the machine's monotonic clock."""

    id: str
    resource: str
    token: int
    holder: str
    """The job and its round. A retried activity has the same."""
    entered: float
    left: float = math.inf
    stall: float = 0
    """The longest that its process stood still, from just before it entered."""
    permits: int = 1
    count: int = 1
    pooled: bool = False
    granted_after: float = -math.inf
    """A token is a time in microseconds from shortly before its grant."""
    terms: str = ""
    hold: str = ""
    task: str = ""
    start: str = ""
    via: str = ""
    workflow_id: str = ""
    """The holder's."""
    runner_id: str = ""
    """The workflow whose activity it is: the holder, or one of its children."""
    pid: int = 0
    short_lease: bool = False
    detained: bool = False
    """Whether a fault was aimed at it."""

    @property
    def ways(self):
        if self.via == SCRIPT:
            return [f"{SCRIPT} {way}" for way in (self.hold, self.start, self.terms)]
        return [self.hold, self.task, self.start, self.via, self.terms]

    @property
    def lease(self):
        return f"{self.token} {self.holder}"


class Register:
    def __init__(self):
        self.fence = 0
        self.head = None
        self.acknowledged = {}
        """Each element, with the one that its writer had read."""
        self.refused = 0

    def read(self, token):
        self.fence = max(self.fence, token)
        return self.head

    def write(self, token, element, after):
        if token < self.fence:
            self.refused += 1
        elif element not in self.acknowledged:
            self.head, self.acknowledged[element] = element, after

    def lost(self):
        kept, element = set(), self.head
        while element is not None:
            kept.add(element)
            element = self.acknowledged[element]
        return [element for element in self.acknowledged if element not in kept]


class Store:
    def __init__(self):
        self.sections = []
        self.registers = defaultdict(Register)
        self.sizes, self.drains = defaultdict(Setting), defaultdict(Setting)
        self.leases = set()
        self.undisturbed = set()
        """Sections whose holder saw them end, and then released a lease that still stood."""
        self._traps = []

    @asynccontextmanager
    async def serving(self):
        """Gives the port."""
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()

    async def detain(self, wanted, seconds, *, heartbeat=True):
        """Make the next section that is ``wanted`` last that long, so that a fault can hit it."""
        trap = (wanted, {"sleep": seconds, "heartbeat": heartbeat}, asyncio.Future())
        self._traps.append(trap)
        try:
            return await trap[2]
        finally:
            self._traps.remove(trap)

    def _orders_for(self, section):
        for wanted, orders, caught in self._traps:
            if not caught.done() and wanted(section):
                section.detained = True
                caught.set_result(section)
                return orders
        return {}

    async def _serve(self, reader, writer):
        section = None
        with suppress(ConnectionError):
            while line := await reader.readline():
                answer = {}
                match json.loads(line):
                    case {"enter": fields}:
                        section = Section(**fields)
                        age = time.time() - section.token / 1e6
                        section.granted_after = time.monotonic() - age - _CLOCK_ERROR_SECONDS
                        self.sections.append(section)
                        self.leases.add((section.resource, section.token))
                        register = self.registers[section.resource]
                        answer = {"head": register.read(section.token), **self._orders_for(section)}
                    case {"append_after": after}:
                        register.write(section.token, section.lease, after)
                    case {"left": left, "stall": stall}:
                        section.left, section.stall = left, stall
                    case {"undisturbed": section_id}:
                        self.undisturbed.add(section_id)
                writer.write(json.dumps(answer).encode() + b"\n")
        if section is not None:
            # Its process was killed, unless it has said when it left.
            section.left = min(section.left, time.monotonic())
        writer.close()
