"""``temporal-threads lock``: look at locks, and release or resize them as an operator."""

import asyncio
from dataclasses import replace
from typing import Annotated

import typer

from temporal_threads import Semaphore
from temporal_threads.cli import lock_options, options, output
from temporal_threads.cli.commands import lock_run
from temporal_threads.cli.connection import Connection
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.lock_json import holder_json
from temporal_threads.cli.lock_session import (
    choose_lock,
    connected_and_serving,
)
from temporal_threads.cli.lock_text import (
    STILL_RUNNING_HINT,
    one_line,
    title,
    unserved_warning,
)
from temporal_threads.cli.lock_views import show_list, show_status
from temporal_threads.locks.admin import revoke
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.protocol.terms import MAX_PERMITS
from temporal_threads.locks.status.summary import status_of

# The reason travels in a message, and a lock ignores any message of over 4,096 bytes.
_MAX_REASON_BYTES = 1_000

app = typer.Typer(help="Hold, inspect, release and resize locks.", rich_markup_mode=None)
app.command(cls=lock_run.RunCommand)(lock_run.run)


@app.command()
@options.connects()
def status(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    resource: lock_options.Resource,
    semaphore: lock_options.IsSemaphore = False,
    pool: lock_options.IsPool = False,
    rate: lock_options.IsRate = False,
    as_json: options.Json = False,
    watch: lock_options.Watch = False,
) -> None:
    """Show who holds a lock, and who waits for it.

    The command looks for a mutex, semaphore, pool or rate limit of that name, unless an option
    names the kind. Waiters are listed in the order in which they will be served, with a request for
    several members as one entry. The columns MODE, COUNT and PRIORITY appear when a caller uses
    those terms. A priority such as `2 (from 4)` has risen by waiting. Times are counted on this
    machine's clock.

    No worker is needed. If none serves the lock, the command reads the lock's history and says so.

    With --json, the output has every field of `LockStatus`, such as `served` and `deadlock`, with
    times in ISO 8601. Each holder also has `held_seconds` and `left_seconds`. Each waiter also has
    `waited_seconds`, and `labels`, which is the first entry of `wants`.

    On a terminal, --watch redraws the screen. Elsewhere it prints the time and the whole status, or
    one line of JSON, at the start and after each change. It reads once a second, or less often if a
    reading is slow, so it can miss a brief lease. If the server stops answering, it says so and
    keeps trying.

    \b
    State of a holder or a member, besides `held` and `free`:
      ending         The lease is over. The holder has until LEFT to stop.
      unclaimed      The lease was carried over continue-as-new, and the
                     next run has not asked for it.
      held directly  The member is locked as a mutex, or through another pool.
      drained        The member is out of service, and has no holder.
      removed        The member has left the pool. Its holder is finishing.
    """
    if rate and (semaphore or pool):
        raise UsageError("give only one of --semaphore, --pool and --rate")
    locks = [] if rate else _candidates(lock_namespace, resource, semaphore, pool)
    if not (semaphore or pool):
        locks.append(Address("rate", lock_namespace, resource))
    show_status(connection, locks, as_json, watch)


@app.command("list")
@options.connects()
def list_locks(
    connection: Connection,
    lock_namespace: Annotated[
        str | None,
        typer.Argument(metavar="NAMESPACE", help="List only the locks of this lock namespace."),
    ] = None,
    as_json: options.Json = False,
    watch: lock_options.Watch = False,
) -> None:
    """List the locks and rate limits that are in use.

    A lock that was first used within the last second may be missing. For a rate limit, the column
    HELD shows how many tokens of the burst are used. No worker is needed. The options --json and
    --watch work as in `lock status`.
    """
    show_list(connection, lock_namespace, as_json, watch)


@app.command()
@options.connects()
def release(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    resource: lock_options.Resource,
    semaphore: lock_options.IsSemaphore = False,
    pool: lock_options.IsPool = False,
    token: Annotated[
        int | None, typer.Option(metavar="N", help="End only the lease with this fencing token.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="End the lease of every holder.")] = False,
    reason: Annotated[
        str,
        typer.Option(
            metavar="TEXT", help="The reason that the holder is given, of up to 1,000 bytes."
        ),
    ] = "",
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Let the lock move on even if the holder's work is reported to be running.",
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """End a lease, and tell its holder.

    The lock moves on when the holder has stopped, or after the grace period if the lock hears
    nothing. Work that is reported to be running keeps the lock, unless you add --force. If the lock
    has several holders, give --token or --all. The exit status is 1 if there is no such lease.

    The command looks for a mutex, semaphore or pool of that name, unless an option names the kind.
    You can name a pool's member as a mutex, or name the pool and give the holder's --token.
    """
    if every and token is not None:
        raise UsageError("give --token or --all, not both")
    reason = output.printable(reason)
    if len(reason.encode()) > _MAX_REASON_BYTES:
        raise UsageError(f"--reason may have {_MAX_REASON_BYTES:,} bytes")
    locks = _candidates(lock_namespace, resource, semaphore, pool)
    why = f"an operator released it: {reason}" if reason else ""
    asyncio.run(_release(connection, locks, token, every, why, force, as_json))


@app.command()
@options.connects()
def resize(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    name: Annotated[str, typer.Argument(metavar="SEMAPHORE", help="The semaphore's name.")],
    permits: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=MAX_PERMITS, help="The new number of permits."),
    ] = None,
    reset: Annotated[
        bool, typer.Option("--reset", help="Go back to the size that the callers state.")
    ] = False,
) -> None:
    """Set the number of a semaphore's permits.

    The size overrides the one that callers state, and lasts until the next resize. If you shrink
    the semaphore, its holders keep their leases. Give either --permits or --reset.
    """
    if reset == (permits is not None):
        raise UsageError("give either --permits N or --reset")
    if not name.strip():
        raise UsageError("SEMAPHORE is empty: if it comes from a variable, set that variable")
    asyncio.run(_resize(connection, Address("semaphore", lock_namespace, name), permits))


def _candidates(namespace: str, name: str, semaphore: bool, pool: bool) -> list[Address]:
    """Return the locks that the command line may mean. With no option, it may be any kind."""
    if semaphore and pool:
        raise UsageError("give --semaphore or --pool, not both")
    if semaphore or pool:
        return [Address("pool" if pool else "semaphore", namespace, name)]
    return [Address(kind, namespace, name) for kind in ("mutex", "semaphore", "pool")]


async def _resize(connection: Connection, address: Address, permits: int | None) -> None:
    async with connected_and_serving(connection) as (client, reader):
        kinds = _candidates(address.namespace, address.resource, semaphore=False, pool=False)
        in_use = [each.address for each in await reader.read_many(kinds) if each.in_use]
        if in_use and address not in in_use:
            raise UsageError(f"only a semaphore has a size, and that is {title(in_use[0])}")
        try:
            semaphore = Semaphore(address.namespace, client=client)
            await semaphore.resize(address.resource, permits=permits)
        except ValueError as error:
            raise UsageError(str(error)) from None
        held = sum(holder.count for holder in status_of(await reader.read(address)).holders)
    if permits is None:
        output.answer(f"The size of {title(address)} is what its callers state")
    else:
        note = f"; {held} are held, and their holders may finish" if held > permits else ""
        output.answer(f"Resized {title(address)} to {permits}{note}")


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
        ended = status_of(replace(lock, holders=chosen))
        holders = ended.holders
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
        released = [holder_json(holder, ended.read_at) for holder in holders]
        output.answer_json({"released": released, "served": lock.served})
        return
    for holder in holders:
        output.answer(
            one_line(f"Ended the lease of {holder.who} on {holder.resource} (token {holder.token})")
        )
    if not force and any(holder.still_running for holder in holders):
        output.note(STILL_RUNNING_HINT)
    if not lock.served:
        output.note(unserved_warning(lock.task_queue))
