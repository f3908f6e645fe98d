"""``temporal-threads pool``: change a pool's members, and show its requests and its use."""

import asyncio
import getpass
import socket
from dataclasses import asdict
from typing import Annotated

import typer

from temporal_threads import MemberStatus, ResourcePool
from temporal_threads.cli import lock_options, options, output
from temporal_threads.cli.connection import Connection
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.lock_options import parse_labels, parse_window
from temporal_threads.cli.lock_session import connected_and_serving, find_past
from temporal_threads.cli.lock_text import one_line, title
from temporal_threads.cli.lock_views import show_status
from temporal_threads.cli.usage_text import usage_text
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.status.past.usage import usage_of
from temporal_threads.locks.status.reader import LockReader
from temporal_threads.locks.status.summary import status_of

app = typer.Typer(help="Manage resource pools.", rich_markup_mode=None)

_MemberNames = Annotated[
    list[str], typer.Argument(metavar="RESOURCE", help="The names of the members.")
]


@app.command()
@options.connects()
def add(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    name: lock_options.PoolName,
    members: _MemberNames,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            help="A label of these members, which requests can ask for. May be repeated.",
        ),
    ] = None,
) -> None:
    """Add members to a pool.

    Adding a member again replaces its labels. A member that is drained stays drained.
    """
    if not name:
        raise UsageError("a pool needs a name")
    asyncio.run(
        _add(connection, Address("pool", lock_namespace, name), members, parse_labels(label))
    )


@app.command()
@options.connects()
def remove(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    name: lock_options.PoolName,
    members: _MemberNames,
) -> None:
    """Remove members from a pool.

    Their holders may finish. A name that is not in the pool is reported, and is not an error.
    """
    asyncio.run(_remove(connection, Address("pool", lock_namespace, name), members))


@app.command()
@options.connects()
def drain(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    name: lock_options.PoolName,
    members: _MemberNames,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="The reason, which `pool status` shows.")
    ] = "",
    by: Annotated[
        str | None, typer.Option(metavar="NAME", help="Who drains them. Default: USER@HOST.")
    ] = None,
) -> None:
    """Take members out of service until they are restored.

    The pool grants a drained member to nobody, and its holder may finish. The member can still be
    locked by its own name, as with `lock run`. If any name is not in the pool, nothing changes, and
    the exit status is 1.
    """
    address, who = Address("pool", lock_namespace, name), _user() if by is None else by
    asyncio.run(_drain(connection, address, members, output.printable(reason), who))


@app.command()
@options.connects()
def restore(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    name: lock_options.PoolName,
    members: _MemberNames,
) -> None:
    """Put drained members back into service.

    If any name is not in the pool, nothing changes, and the exit status is 1.
    """
    asyncio.run(_restore(connection, Address("pool", lock_namespace, name), members))


@app.command()
@options.connects()
def status(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    name: lock_options.PoolName,
    as_json: options.Json = False,
    watch: lock_options.Watch = False,
) -> None:
    """Show a pool's members, holders and waiters.

    Each waiter is shown with the reason why it waits, and each drained member with who drained it,
    when and why. No worker is needed. The states, --json and --watch are those of `lock status`.
    """
    show_status(connection, [Address("pool", lock_namespace, name)], as_json, watch)


@app.command()
@options.connects()
def report(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    name: lock_options.PoolName,
    since: lock_options.Since = None,
    until: lock_options.Until = None,
    longest: Annotated[
        int, typer.Option(metavar="N", min=0, help="How many of the longest waits to list.")
    ] = 10,
    as_json: options.Json = False,
) -> None:
    """Show how busy each member was, and who waited longest.

    No worker is needed. With --json, durations are in seconds, and utilisation is from 0 to 1.
    """
    address, window = Address("pool", lock_namespace, name), parse_window(since, until)
    usage = usage_of(asyncio.run(find_past(connection, [address], window)), longest=longest)
    if as_json:
        output.answer_json(asdict(usage))
    else:
        output.answer(usage_text(usage))


async def _add(
    connection: Connection, address: Address, members: list[str], labels: dict[str, str]
) -> None:
    async with connected_and_serving(connection) as (client, reader):
        pool = ResourcePool(address.namespace, address.resource, client=client)
        lock = await reader.read(address)
        if not lock.served:
            raise CommandError(
                f"no worker serves {title(address)}, whose --lock-task-queue is {lock.task_queue}"
            )
        try:
            await pool.add_all(members, labels=labels)
        except ValueError as error:
            raise UsageError(str(error)) from None
        for member in members:
            output.answer(one_line(f"Added {member} to {title(address)}"))


async def _remove(connection: Connection, address: Address, members: list[str]) -> None:
    async with connected_and_serving(connection) as (client, reader):
        pool = ResourcePool(address.namespace, address.resource, client=client)
        lock = await reader.read(address)
        known = {member.name for member in lock.state.members}
        held = {holder.member for holder in lock.holders}
        await pool.remove_all(member for member in members if member in known)
        for member in members:
            if member not in known:
                output.answer(one_line(f"{member} is not in {title(address)}"))
                continue
            note = "; its holder may finish" if member in held else ""
            output.answer(one_line(f"Removed {member} from {title(address)}{note}"))


async def _drain(
    connection: Connection, address: Address, names: list[str], reason: str, by: str | None
) -> None:
    async with connected_and_serving(connection) as (client, reader):
        pool = ResourcePool(address.namespace, address.resource, client=client)
        for member in await _find_members(reader, address, names):
            try:
                await pool.drain(member.name, reason=reason, by=by)
            except ValueError as error:
                raise UsageError(str(error)) from None
            note = f"; {member.holder.who} holds it, and may finish" if member.holder else ""
            output.answer(one_line(f"Drained {member.name} in {title(address)}{note}"))


async def _restore(connection: Connection, address: Address, names: list[str]) -> None:
    async with connected_and_serving(connection) as (client, reader):
        pool = ResourcePool(address.namespace, address.resource, client=client)
        for member in await _find_members(reader, address, names):
            if member.drain is None:
                output.answer(one_line(f"{member.name} is not drained in {title(address)}"))
                continue
            await pool.restore(member.name)
            output.answer(one_line(f"Restored {member.name} in {title(address)}"))


async def _find_members(
    reader: LockReader, address: Address, names: list[str]
) -> list[MemberStatus]:
    """Give the members with these names. A misspelt one is refused before anything is changed."""
    members = status_of(await reader.read(address)).members
    known = {member.name: member for member in members if member.state != "removed"}
    if unknown := [name for name in names if name not in known]:
        raise CommandError(f"{title(address)} has no member {', '.join(map(repr, unknown))}")
    return [known[name] for name in dict.fromkeys(names)]


def _user() -> str | None:
    """Name the person at this terminal, which the client's identity does not."""
    try:
        return output.printable(f"{getpass.getuser()}@{socket.gethostname()}")
    except (KeyError, OSError):
        # A container may run as a user that has no name.
        return None
