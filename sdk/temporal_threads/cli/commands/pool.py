"""``temporal-threads pool``: a resource pool's members and requests."""

import asyncio
from typing import Annotated

import typer

from temporal_threads import ResourcePool
from temporal_threads.cli import lock_options, options, output
from temporal_threads.cli.commands.lock import hosting, show_status
from temporal_threads.cli.connection import Connection
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.lock_options import parse_labels
from temporal_threads.cli.lock_report import one_line, title
from temporal_threads.locks.protocol import Address

app = typer.Typer(help="Manage resource pools.", rich_markup_mode=None)

Members = Annotated[list[str], typer.Argument(metavar="RESOURCE", help="The members.")]


@app.command()
@options.connects()
def add(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    name: lock_options.PoolName,
    members: Members,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="What requests can ask for.")
    ] = None,
) -> None:
    """Add members to a pool. Adding one again replaces its labels."""
    asyncio.run(
        _add(connection, Address("pool", lock_namespace, name), members, parse_labels(label))
    )


@app.command()
@options.connects()
def remove(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    name: lock_options.PoolName,
    members: Members,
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
    async with hosting(connection) as (client, admin):
        pool = ResourcePool(address.namespace, address.resource, client=client)
        reading = await admin.read(address)
        if not reading.served:
            raise CommandError(
                f"no worker serves {title(address)}, whose --lock-task-queue is "
                f"{reading.task_queue}"
            )
        for member in members:
            try:
                await pool.add(member, labels=labels)
            except ValueError as error:
                raise UsageError(str(error)) from None
            output.answer(one_line(f"Added {member} to {title(address)}"))


async def _remove(connection: Connection, address: Address, members: list[str]) -> None:
    async with hosting(connection) as (client, admin):
        pool = ResourcePool(address.namespace, address.resource, client=client)
        reading = await admin.read(address)
        known = {member.name for member in reading.state.members}
        held = {holding.resource for holding in reading.holdings}
        for member in members:
            if member not in known:
                output.answer(one_line(f"{member} is not in {title(address)}"))
                continue
            await pool.remove(member)
            note = "; its holder may finish" if member in held else ""
            output.answer(one_line(f"Removed {member} from {title(address)}{note}"))
