"""``temporal-threads dev``: run Temporal's dev server until stopped."""

import os
from pathlib import Path
from typing import Annotated

import typer

from temporal_threads.cli import options, output
from temporal_threads.cli.connection import Connection, local_address
from temporal_threads.cli.errors import UsageError
from temporal_threads.cli.process.signals import run_until_signal
from temporal_threads_dev_server import DevServer

_LAST_PORT = 65535


def dev(
    context: typer.Context,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=_LAST_PORT,
            help="The server's port. 0 picks a free one. Default: 7233.",
        ),
    ] = None,
    ui_port: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            max=_LAST_PORT,
            help="The Web UI's port. 0 picks a free one. Default: --port plus 1000.",
        ),
    ] = None,
    ui: Annotated[bool, typer.Option(help="Serve the Web UI, or leave it off.")] = True,
    db_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            dir_okay=False,
            help="The SQLite file for the data. Default: temporal-threads/dev-server.db under "
            "XDG_DATA_HOME, or else under ~/.local/share.",
        ),
    ] = None,
    in_memory: Annotated[
        bool, typer.Option("--in-memory", help="Keep the data in memory, and lose it on exit.")
    ] = False,
    tuned: Annotated[
        bool,
        typer.Option(
            "--tuned/--stock",
            help="Use settings that make the server faster, or Temporal's own defaults.",
        ),
    ] = True,
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace",
            "-n",
            metavar="NAME",
            help="A namespace to create beside `default`. Default: TEMPORAL_NAMESPACE.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run Temporal's dev server and Web UI until stopped.

    The server listens only on loopback. Ctrl-C or SIGTERM stops it, and the exit status is then 0.
    With --json, one line with `address`, `ui_url` and `db_file` is printed once the server answers.
    """
    connection = Connection(namespace=namespace).with_defaults(context.obj)
    if connection.address:
        raise UsageError("dev listens only on loopback: pass --port in place of --address")
    if in_memory and db_file:
        raise UsageError("pass either --db-file or --in-memory, not both")
    if port is None:
        port = int(local_address().rpartition(":")[2])
    if ui_port is None:
        ui_port = port + 1000 if 0 < port <= _LAST_PORT - 1000 else 0
    namespace = connection.namespace or os.environ.get("TEMPORAL_NAMESPACE")
    server = DevServer(
        port=port,
        ui_port=ui_port,
        ui=ui,
        db_file=None if in_memory else db_file or _default_db_file(),
        tuned=tuned,
        namespaces=[namespace] if namespace else [],
    )
    run_until_signal(_serve(server, as_json))


def _default_db_file() -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return data / "temporal-threads" / "dev-server.db"


async def _serve(server: DevServer, as_json: bool) -> None:
    async with server:
        if as_json:
            output.answer_json(
                {"address": server.address, "ui_url": server.ui_url, "db_file": server.db_file}
            )
        else:
            output.answer(f"Server  {server.address}")
            output.answer(f"Web UI  {server.ui_url or 'off'}")
            output.answer(f"Data    {server.db_file or 'in memory'}")
            output.note("Ctrl-C stops it.", "dim")
        await server.watch()
