"""The list of subcommands, and the one place where an error becomes an exit status."""

import signal
import sys
from typing import Annotated, NoReturn

import typer
from temporalio.service import RPCError

from temporal_threads import __version__
from temporal_threads.cli import options, output
from temporal_threads.cli.commands import (
    dev,
    fan_out,
    lock,
    pool,
    replay,
    run,
    thread,
    timeline,
    tree,
    worker,
)
from temporal_threads.cli.connection import Connection
from temporal_threads.cli.errors import CommandError
from temporal_threads.compat import UnsupportedTemporalioError
from temporal_threads_dev_server import DevServerError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(dev.dev)
# Unknown options are passed on as arguments, so that a workflow can be given a negative number.
app.command(context_settings={"ignore_unknown_options": True})(run.run)
app.command()(worker.worker)
app.command()(replay.replay)
app.command()(tree.tree)
app.command()(timeline.timeline)
app.add_typer(thread.app, name="thread")
app.add_typer(fan_out.app, name="fan-out")
app.add_typer(lock.app, name="lock")
app.add_typer(pool.app, name="pool")


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    address: options.Address = None,
    namespace: options.Namespace = None,
    profile: options.Profile = None,
    client: options.ClientFactory = None,
    lock_task_queue: options.LockTaskQueue = None,
    host_locks: options.HostLocks = None,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Threads and locks for Temporal workflows.

    The connection options go before or after the subcommand. A command uses the configured server,
    or else a local one at 127.0.0.1:7233, an address that TEMPORAL_THREADS_LOCAL_ADDRESS overrides.
    Results go to stdout, and logs and errors to stderr.

    \b
    Exit status, unless the command's help says otherwise:
      0         The command succeeded.
      1         The command, or the workflow that it ran, failed.
      2         The command line is wrong.
      130, 143  Ctrl-C or SIGTERM interrupted the command.
    """
    if version:
        output.answer(f"temporal-threads {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        output.answer(context.get_help())
        raise typer.Exit(2)
    context.obj = Connection(address, namespace, profile, client, lock_task_queue, host_locks)


def main() -> NoReturn:
    """Run the command in ``sys.argv``, and exit with its status."""
    try:
        sys.exit(app(prog_name="temporal-threads", standalone_mode=False))
    except CommandError as error:
        _fail(str(error), error.status, error.traceback)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except (DevServerError, UnsupportedTemporalioError) as error:
        _fail(str(error))
    except RPCError as error:
        _fail(f"the call to the server failed: {error.message or error.status.name}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _fail(message: str, status: int = 1, traceback: str = "") -> NoReturn:
    if traceback:
        output.note(traceback.rstrip())
    output.error(message)
    sys.exit(status)
