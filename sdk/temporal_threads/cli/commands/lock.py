"""``temporal-threads lock``: look at locks, and release them as an operator."""

import asyncio
from dataclasses import asdict, replace
from typing import Annotated

import typer

from temporal_threads.cli import lock_options, options, output
from temporal_threads.cli.commands import lock_run
from temporal_threads.cli.connection import Connection
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.lock_report import HolderReport, report_of
from temporal_threads.cli.lock_session import (
    choose_lock,
    connected,
    connected_and_serving,
    reader_for,
    show_status,
)
from temporal_threads.cli.lock_text import (
    STILL_RUNNING_HINT,
    one_line,
    table,
    title,
    unserved_warning,
)
from temporal_threads.locks.admin import revoke
from temporal_threads.locks.listing import running_locks
from temporal_threads.locks.protocol import Address

# The reason travels in a message, and a lock ignores any message of over 4,096 bytes.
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
    """Show who holds a lock, what is still stopping, and who waits. It needs no worker."""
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
    force: Annotated[
        bool, typer.Option("--force", help="Move on even if its work is reported to be running.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """End a lease, and tell its holder.

    The lock moves on when the holder has stopped. If it hears nothing, it does so after the grace
    period. Work that is reported to be running keeps the lock, unless you add --force.
    """
    if every and token is not None:
        raise UsageError("give --token or --all, not both")
    reason = output.printable(reason)
    if len(reason.encode()) > _MAX_REASON_BYTES:
        raise UsageError(f"--reason may have {_MAX_REASON_BYTES:,} bytes")
    locks = _candidates(lock_namespace, resource, semaphore, pool)
    why = f"an operator released it: {reason}" if reason else ""
    asyncio.run(_release(connection, locks, token, every, why, force, as_json))


def _candidates(namespace: str, name: str, semaphore: bool, pool: bool) -> list[Address]:
    """Return the locks that the command line may mean. With no option, it may be any kind."""
    if semaphore and pool:
        raise UsageError("give --semaphore or --pool, not both")
    if semaphore or pool:
        return [Address("pool" if pool else "semaphore", namespace, name)]
    return [Address(kind, namespace, name) for kind in ("mutex", "semaphore", "pool")]


async def _list(connection: Connection, namespace: str | None, as_json: bool) -> None:
    async with connected(connection) as session:
        addresses = await running_locks(session.client, namespace)
        reader = reader_for(session)
        locks = await asyncio.gather(
            *map(reader.without_closed_waiters, await reader.read_many(addresses))
        )
    reports = [report_of(lock) for lock in locks if lock.in_use]
    reports.sort(key=lambda report: (report.namespace, report.name))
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
            _holder_names(report.holders),
        ]
        for report in reports
    ]
    header = ["KIND", "NAMESPACE", "NAME", "HELD", "WAITING", "HOLDERS"]
    output.answer(table(header, rows) if rows else "No lock is in use.")
    for task_queue in sorted({report.task_queue for report in reports if not report.served}):
        output.answer(f"\n{unserved_warning(task_queue)}")


def _holder_names(holders: list[HolderReport]) -> str:
    names = list(dict.fromkeys(holder.who for holder in holders))
    return ", ".join(names[:3]) + (", ..." if names[3:] else "")


async def _release(
    connection: Connection,
    locks: list[Address],
    token: int | None,
    every: bool,
    reason: str,
    force: bool,
    as_json: bool,
) -> None:
    async with connected_and_serving(connection) as (client, reader):
        lock = await choose_lock(reader, locks)
        chosen = [each for each in lock.holders if token in (None, each.ticket.token)]
        name = title(lock.address)
        holders = report_of(replace(lock, holders=chosen)).holders
        if not holders:
            raise CommandError(f"{name} is not held" + (f" with token {token}" if token else ""))
        if len(holders) > 1 and not every:
            raise UsageError(
                f"{name} has {len(holders)} holders: give --all, or a --token from `lock status`"
            )
        await asyncio.gather(
            *(revoke(client, reader, each, reason, force=force) for each in chosen)
        )
    if as_json:
        output.answer_json({"released": [asdict(h) for h in holders], "served": lock.served})
        return
    for holder in holders:
        output.answer(
            one_line(f"Ended the lease of {holder.who} on {holder.resource} (token {holder.token})")
        )
    if not force and any(holder.still_running for holder in holders):
        output.note(STILL_RUNNING_HINT)
    if not lock.served:
        output.note(unserved_warning(lock.task_queue))
