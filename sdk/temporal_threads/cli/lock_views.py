"""Carrying out ``lock status``, ``pool status`` and ``lock list``, once or as a watch."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from temporal_threads.cli.connection import Connection, Session
from temporal_threads.cli.lock_json import status_json
from temporal_threads.cli.lock_session import choose_lock, connected, reader_for
from temporal_threads.cli.lock_text import list_text, status_text
from temporal_threads.cli.process.signals import run_until_signal
from temporal_threads.cli.watching import View
from temporal_threads.locks.listing import running_locks
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.status.results import LockStatus
from temporal_threads.locks.status.summary import status_of

Found = TypeVar("Found")


def show_status(
    connection: Connection, candidates: list[Address], as_json: bool, watch: bool
) -> None:
    """Carry out ``lock status`` or ``pool status``."""

    def view_for(session: Session) -> View[LockStatus]:
        has_read = False

        async def read() -> LockStatus:
            nonlocal has_read
            reader = reader_for(session)
            lock, has_read = await choose_lock(reader, candidates, quiet=has_read), True
            return status_of(await reader.with_deadlock(await reader.without_closed_waiters(lock)))

        return View(read, status_text, status_json)

    _show(connection, view_for, as_json, watch)


def show_list(connection: Connection, namespace: str | None, as_json: bool, watch: bool) -> None:
    """Carry out ``lock list``."""
    _show(connection, lambda session: _list_view(session, namespace), as_json, watch)


def _list_view(session: Session, namespace: str | None) -> View[list[LockStatus]]:
    async def read() -> list[LockStatus]:
        addresses = await running_locks(session.client, namespace)
        reader = reader_for(session)
        locks = await asyncio.gather(
            *map(reader.without_closed_waiters, await reader.read_many(addresses))
        )
        statuses = (status_of(lock) for lock in locks if lock.in_use)
        return sorted(statuses, key=lambda each: (each.namespace, each.name, each.kind))

    return View(read, list_text, lambda statuses: list(map(status_json, statuses)))


def _show(
    connection: Connection, view_for: Callable[[Session], View[Found]], as_json: bool, watch: bool
) -> None:
    """Connect, and show a view once or until Ctrl-C, which is the normal end of a watch."""

    async def connect_and_show() -> None:
        async with connected(connection) as session:
            await view_for(session).show(as_json=as_json, watch=watch)

    if watch:
        run_until_signal(connect_and_show())
    else:
        asyncio.run(connect_and_show())
