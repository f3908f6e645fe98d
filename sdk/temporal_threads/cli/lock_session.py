"""What the ``lock`` and ``pool`` commands share: connecting, and picking the lock to act on."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from temporalio.client import Client

from temporal_threads.cli import output
from temporal_threads.cli.connection import Connection, Session
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.lock_text import title
from temporal_threads.cli.logs import show_logs
from temporal_threads.errors import ThreadsError
from temporal_threads.locks.in_process.hosting import serving_locks
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.status.past.reader import LockPast, read_past
from temporal_threads.locks.status.reader import LockReader, LockReading


@asynccontextmanager
async def connected(connection: Connection) -> AsyncIterator[Session]:
    """Connect, say to which server, and report the library's errors as the command's own."""
    show_logs(brief=True)
    async with connection.open() as session:
        output.note(f"Using {session}", "dim")
        try:
            yield session
        except ThreadsError as error:
            raise CommandError(str(error)) from error


@asynccontextmanager
async def connected_and_serving(connection: Connection) -> AsyncIterator[tuple[Client, LockReader]]:
    """Connect and serve locks, so that a change to a lock takes effect with no other worker."""
    async with connected(connection) as session, serving_locks(session.client):
        yield session.client, reader_for(session, serving=True)


def reader_for(session: Session, *, serving: bool = False) -> LockReader:
    """Make a reader with the session's settings. Set ``serving`` inside ``serving_locks``."""
    plugin = session.plugin
    return LockReader(
        session.client,
        plugin.lock_task_queue,
        tuning=plugin.tuning,
        hosted=serving and plugin.host_locks,
    )


async def choose_lock(
    reader: LockReader, candidates: list[Address], *, quiet: bool = False
) -> LockReading:
    """Of locks of different kinds that share a name, return the one in use, or else the first."""
    readings = await asyncio.gather(*map(reader.read, candidates))
    in_use = [reading for reading in readings if reading.in_use]
    if len(in_use) > 1 and in_use[0].address.kind != "mutex":
        one, other_kind = (reading.address.kind for reading in in_use[:2])
        raise UsageError(
            f"a {one} and a {other_kind} have this name: add --{one} or --{other_kind}"
        )
    for other in () if quiet else in_use[1:]:
        output.note(f"There is also {title(other.address)}: add --{other.address.kind} for that")
    return (in_use or readings)[0]


async def find_past(
    connection: Connection, candidates: list[Address], window: tuple[int, int]
) -> LockPast:
    """Read the past of the first of ``candidates`` that was in use in the window."""
    async with connected(connection) as session:
        for address in candidates:
            past = await read_past(session.client, address, *window, tuning=session.plugin.tuning)
            if past.is_known:
                return past
    names = " or ".join(map(title, candidates))
    raise CommandError(
        " ".join([f"the server has no record of {names} in that time.", *past.notes])
    )
