"""``temporal-threads lock run``: flock(1), across machines."""

import asyncio
import os
import signal
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from temporal_threads.cli import lock_options, options
from temporal_threads.cli.connection import Connection
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.lock_options import parse_duration
from temporal_threads.cli.logs import show_logs
from temporal_threads.cli.run_request import RunRequest
from temporal_threads.locks.protocol import DEFAULT_GRACE_SECONDS
from temporal_threads.locks.protocol.terms import DEFAULT_PRIORITY, FIRST_PRIORITY, LAST_PRIORITY

if TYPE_CHECKING:
    from temporal_threads.cli.process.job import JobExit

# The lock's grace period is this much longer than the command's, so SIGKILL has time to act.
_KILL_SECONDS = 2
# This is EX_UNAVAILABLE. The status 1 would tell a script that the lock is merely taken.
_UNAVAILABLE_STATUS = 69


class RunCommand(TyperCommand):
    """The parser of ``lock run``, which insists on ``--`` before the command.

    Without that, a user who left out the resource would lock the program's name in its place.
    Click gives ``command`` every word after the first resource, so those before the ``--`` are
    moved to ``resource``.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = list(args)
        rest = super().parse_args(ctx, args)
        words = ctx.params["command"]
        length = len(typed) - typed.index("--") - 1 if "--" in typed else 0
        if not 0 < length <= len(words):
            raise UsageError("the form is: lock run NAMESPACE RESOURCE... -- COMMAND [ARGUMENT]...")
        ctx.params["resource"] = [ctx.params["resource"], *words[:-length]]
        ctx.params["command"] = words[-length:]
        return rest


# This command's --namespace has no short form, because users of flock(1) read -n as --nonblock.
_Namespace = Annotated[
    str | None, typer.Option(metavar="NAME", help="Overrides TEMPORAL_NAMESPACE.")
]


@options.connects(namespace=_Namespace)
def run(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    resource: Annotated[
        Any,
        typer.Argument(
            metavar="RESOURCE...",
            parser=str,
            help="The resources, or the names of semaphores, rate limits or one pool.",
        ),
    ],
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND", help="Run as it is, with no shell.")
    ],
    wait: Annotated[
        str | None,
        typer.Option("--wait", "--timeout", "-w", metavar="TIME", help="Give up after this long."),
    ] = None,
    nonblock: Annotated[
        bool, typer.Option("--nonblock", "--nb", help="Give up unless the lock is free.")
    ] = False,
    conflict_exit_code: Annotated[
        int,
        typer.Option(
            "--conflict-exit-code", "-E", min=0, max=255, metavar="N", help="Status on giving up."
        ),
    ] = 1,
    pool: lock_options.IsPool = False,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="With --pool: what the member must have."),
    ] = None,
    member: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE,...", help="With --pool: one of several members to take together."
        ),
    ] = None,
    same: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="With --pool: a label in which the members must agree."),
    ] = None,
    permits: Annotated[
        list[str] | None,
        typer.Option(metavar="[RESOURCE=]N", help="RESOURCE names a semaphore of N permits."),
    ] = None,
    rate: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[RESOURCE=]N[/TIME]", help="RESOURCE names a rate limit, such as 50/1m."
        ),
    ] = None,
    burst: Annotated[
        list[str] | None,
        typer.Option(metavar="[RESOURCE=]N", help="With --rate: how many tokens it can save up."),
    ] = None,
    count: Annotated[
        list[str] | None,
        typer.Option(metavar="[RESOURCE=]N", help="How many permits, members or tokens to take."),
    ] = None,
    shared: Annotated[
        bool, typer.Option("--shared", "-s", help="Only read: hold beside other readers.")
    ] = False,
    shared_for: Annotated[
        list[str] | None, typer.Option(metavar="RESOURCE", help="Only read this one of several.")
    ] = None,
    priority: Annotated[
        int,
        typer.Option(
            metavar="N", min=FIRST_PRIORITY, max=LAST_PRIORITY, help="1 goes first, and 5 last."
        ),
    ] = DEFAULT_PRIORITY,
    unlock_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop the command after this long.")
    ] = None,
    grace: Annotated[
        str, typer.Option(metavar="TIME", help="From SIGTERM to SIGKILL, when it is stopped.")
    ] = str(DEFAULT_GRACE_SECONDS),
    patience: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Keep the lock through an outage of this long. Default: 20 s."
        ),
    ] = None,
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Say nothing of waiting or giving up.")
    ] = False,
) -> None:
    """Run a command while holding one lock or several, and exit with its status.

    TIME is seconds, or a duration such as 1h30m. The command finds its lease in
    TEMPORAL_THREADS_LOCK_RESOURCE and TEMPORAL_THREADS_LOCK_TOKEN, and each of several in the same
    names with _1, _2 and so on. If a lock is lost, the command and its descendants are stopped
    before the lock moves on, and the status is 75.
    """
    _require_posix()
    # These two cannot be imported on Windows, where the other commands have to work.
    from temporal_threads.cli.process.job import SupervisedJob
    from temporal_threads.cli.process.locked_command import LockedCommand

    if nonblock and wait is not None:
        raise UsageError("give --nonblock or --wait, not both")
    stop_within = parse_duration(grace, "--grace")
    lease_seconds = None
    if unlock_timeout is not None:
        lease_seconds = parse_duration(unlock_timeout, "--unlock-timeout", positive=True)
    terms: dict[str, Any] = {"grace": stop_within + _KILL_SECONDS, "priority": priority}
    if patience is not None:
        terms["patience"] = parse_duration(patience, "--patience", positive=True)
    if nonblock or wait is not None:
        terms["wait_timeout"] = 0 if wait is None else parse_duration(wait, "--wait")
    request = RunRequest(
        namespace=lock_namespace,
        resources=resource,
        pool=pool,
        labels=label or (),
        members=member or (),
        same=same or (),
        permits=permits or (),
        rates=rate or (),
        bursts=burst or (),
        counts=count or (),
        shared=shared,
        shared_for=shared_for or (),
        lease_seconds=lease_seconds,
        terms=terms,
    )
    request.check()
    show_logs(brief=True)
    with SupervisedJob(stop_within) as job:
        locked = LockedCommand(request, command, job, quiet)
        outcome = asyncio.run(locked.run(connection))
    if outcome is None:
        raise typer.Exit(conflict_exit_code)
    _exit_as(outcome)


def _require_posix() -> None:
    """Refuse a system on which the command could not be stopped when its lock is lost."""
    try:
        from os import killpg  # noqa: F401
        from termios import tcgetattr  # noqa: F401
    except ImportError:
        raise CommandError(
            "lock run needs a POSIX system, whose process groups let it stop a command that has "
            "lost its lock: on Windows, run it in WSL, or take the lock in a Python script",
            status=_UNAVAILABLE_STATUS,
        ) from None


def _exit_as(outcome: "JobExit") -> None:
    """End this process in the way that the command ended, as far as a shell can tell."""
    number = -outcome.returncode
    if outcome.from_keyboard or number == signal.SIGINT:
        # A shell goes on with its loop or script unless its child dies of the Ctrl-C.
        signal.signal(number, signal.SIG_DFL if number == signal.SIGINT else signal.SIG_IGN)
        os.kill(0 if outcome.from_keyboard else os.getpid(), number)
    raise typer.Exit(128 + number if number > 0 else outcome.returncode)
