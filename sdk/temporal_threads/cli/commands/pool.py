"""``temporal-threads pool``: change a resource pool's members, and show its requests."""

import asyncio
from typing import Annotated

import typer

from temporal_threads import ResourcePool
from temporal_threads.cli import lock_options, options, output
from temporal_threads.cli.connection import Connection
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.lock_options import parse_labels
from temporal_threads.cli.lock_session import connected_and_serving, show_status
from temporal_threads.cli.lock_text import one_line, title
from temporal_threads.locks.protocol import Address

app = typer.Typer(help="Manage resource pools.", rich_markup_mode=None)

_MemberNames = Annotated[list[str], typer.Argument(metavar="RESOURCE", help="The members.")]


@app.command()
@options.connects()
def add(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    name: lock_options.PoolName,
    members: _MemberNames,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="What requests can ask for.")
    ] = None,
) -> None:
    """Add members to a pool. Adding one again replaces its labels."""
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
    """Remove members from a pool. Their holders may finish."""
    asyncio.run(_remove(connection, Address("pool", lock_namespace, name), members))


@app.command()
@options.connects()
def status(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    name: lock_options.PoolName,
    as_json: options.Json = False,
) -> None:
    """Show a pool's members, their holders, and why each request waits."""
    asyncio.run(show_status(connection, [Address("pool", lock_namespace, name)], as_json))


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
