"""``temporal-threads lock``: look at locks, and release them as an operator."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, replace
from typing import Annotated

import typer
from temporalio.client import Client

from temporal_threads.cli import lock_options, options, output
from temporal_threads.cli.commands import lock_run
from temporal_threads.cli.connection import Connection, Session
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.lock_report import (
    Holder,
    as_text,
    one_line,
    report_of,
    table,
    title,
    unserved,
)
from temporal_threads.cli.logs import show_logs
from temporal_threads.errors import ThreadsError
from temporal_threads.locks.admin import Admin, Reading
from temporal_threads.locks.in_process.proxy import serving
from temporal_threads.locks.protocol import Address

# A lock ignores a message of over 4,096 bytes.
_MAX_REASON_BYTES = 1_000

app = typer.Typer(help="Hold, inspect and release locks.", rich_markup_mode=None)
app.command(cls=lock_run.RunCommand)(lock_run.run)


@app.command()
@options.connects()
def status(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    resource: lock_options.Resource,
    semaphore: lock_options.IsSemaphore = False,
    pool: lock_options.IsPool = False,
    as_json: options.Json = False,
) -> None:
    """Show who holds a lock, for how long, and who waits. It needs no worker."""
    locks = _candidates(lock_namespace, resource, semaphore, pool)
    asyncio.run(show_status(connection, locks, as_json))


@app.command("list")
@options.connects()
def list_locks(
    connection: Connection,
    lock_namespace: Annotated[
        str | None, typer.Argument(metavar="NAMESPACE", help="Only this lock namespace.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the mutexes, semaphores and pools that are in use."""
    asyncio.run(_list(connection, lock_namespace, as_json))


@app.command()
@options.connects()
def release(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    resource: lock_options.Resource,
    semaphore: lock_options.IsSemaphore = False,
    pool: lock_options.IsPool = False,
    token: Annotated[
        int | None, typer.Option(metavar="N", help="Only the lease with this token.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Every holder, if it has several.")] = False,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="What the holder is told.")] = "",
    as_json: options.Json = False,
) -> None:
    """End a lease, and tell its holder.

    The lock moves on when the holder has stopped, or after its grace period.
    """
    if every and token is not None:
        raise UsageError("give --token or --all, not both")
    reason = output.printable(reason)
    if len(reason.encode()) > _MAX_REASON_BYTES:
        raise UsageError(f"--reason may have {_MAX_REASON_BYTES:,} bytes")
    locks = _candidates(lock_namespace, resource, semaphore, pool)
    why = f"an operator released it: {reason}" if reason else ""
    asyncio.run(_release(connection, locks, token, every, why, as_json))


@asynccontextmanager
async def connected(connection: Connection) -> AsyncIterator[Session]:
    show_logs(brief=True)
    async with connection.open() as session:
        output.note(f"Using {session}", "dim")
        try:
            yield session
        except ThreadsError as error:
            raise CommandError(str(error)) from error


@asynccontextmanager
async def hosting(connection: Connection) -> AsyncIterator[tuple[Client, Admin]]:
    """For a command that changes a lock, and must take effect with no other worker."""
    async with connected(connection) as session, serving(session.client) as task_queue:
        yield session.client, Admin(session.client, task_queue, hosted=session.plugin.host_locks)


def _candidates(namespace: str, name: str, semaphore: bool, pool: bool) -> list[Address]:
    if semaphore and pool:
        raise UsageError("give --semaphore or --pool, not both")
    if semaphore or pool:
        return [Address("pool" if pool else "semaphore", namespace, name)]
    return [Address(kind, namespace, name) for kind in ("mutex", "semaphore", "pool")]


async def _choose(admin: Admin, locks: list[Address]) -> Reading:
    """The one that is in use, or else the first."""
    readings = await asyncio.gather(*map(admin.read, locks))
    in_use = [reading for reading in readings if reading.in_use]
    if len(in_use) > 1 and in_use[0].address.kind != "mutex":
        raise UsageError("a semaphore and a pool have this name: add --semaphore or --pool")
    for other in in_use[1:]:
        output.note(f"There is also {title(other.address)}: add --{other.address.kind} for that")
    return (in_use or readings)[0]


async def show_status(connection: Connection, locks: list[Address], as_json: bool) -> None:
    async with connected(connection) as session:
        admin = Admin(session.client, session.plugin.lock_task_queue)
        report = report_of(await _choose(admin, locks))
    if as_json:
        output.answer_json(asdict(report))
    else:
        output.answer(as_text(report))


async def _list(connection: Connection, namespace: str | None, as_json: bool) -> None:
    async with connected(connection) as session:
        readings = await Admin(session.client, session.plugin.lock_task_queue).read_all(namespace)
    reports = [report_of(reading) for reading in readings]
    if as_json:
        output.answer_json([asdict(report) for report in reports])
        return
    rows = [
        [
            report.kind,
            report.namespace,
            report.name,
            f"{len(report.holders)}/{report.capacity}",
            len(report.waiters),
            _names(report.holders),
        ]
        for report in reports
    ]
    header = ["KIND", "NAMESPACE", "NAME", "HELD", "WAITING", "HOLDERS"]
    output.answer(table(header, rows) if rows else "No lock is in use.")
    for task_queue in sorted({report.task_queue for report in reports if not report.served}):
        output.answer(f"\n{unserved(task_queue)}")


def _names(holders: list[Holder]) -> str:
    names = list(dict.fromkeys(holder.who for holder in holders))
    return ", ".join(names[:3]) + (", ..." if names[3:] else "")


async def _release(
    connection: Connection,
    locks: list[Address],
    token: int | None,
    every: bool,
    reason: str,
    as_json: bool,
) -> None:
    async with hosting(connection) as (_, admin):
        reading = await _choose(admin, locks)
        holdings = [each for each in reading.holdings if token in (None, each.ticket.token)]
        name, holders = (
            title(reading.address),
            report_of(replace(reading, holdings=holdings)).holders,
        )
        if not holders:
            raise CommandError(f"{name} is not held" + (f" with token {token}" if token else ""))
        if len(holders) > 1 and not every:
            raise UsageError(
                f"{name} has {len(holders)} holders: give --all, or a --token from `lock status`"
            )
        await asyncio.gather(*(admin.revoke(holding, reason) for holding in holdings))
    if as_json:
        output.answer_json({"released": [asdict(h) for h in holders], "served": reading.served})
        return
    for holder in holders:
        output.answer(
            one_line(f"Ended the lease of {holder.who} on {holder.resource} (token {holder.token})")
        )
    if not reading.served:
        output.note(unserved(reading.task_queue))
