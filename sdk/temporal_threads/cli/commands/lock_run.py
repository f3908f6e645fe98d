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
_FORM = "NAMESPACE RESOURCE... -- COMMAND [ARGUMENT]..."


class RunCommand(TyperCommand):
    """The parser of ``lock run``, which insists on ``--`` before the command.

    Without that, a user who left out the resource would lock the program's name in its place.
    Click gives ``command`` every word after the first resource, so those before the ``--`` are
    moved to ``resource``.
    """

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", _FORM]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = list(args)
        rest = super().parse_args(ctx, args)
        words = ctx.params["command"]
        length = len(typed) - typed.index("--") - 1 if "--" in typed else 0
        if not 0 < length <= len(words):
            raise UsageError(f"the form is: lock run {_FORM}")
        ctx.params["resource"] = [ctx.params["resource"], *words[:-length]]
        ctx.params["command"] = words[-length:]
        return rest


# This command's --namespace has no short form, because users of flock(1) read -n as --nonblock.
_Namespace = Annotated[str | None, typer.Option(metavar="NAME", help=options.NAMESPACE_HELP)]


@options.connects(namespace=_Namespace)
def run(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    resource: Annotated[
        Any,
        typer.Argument(
            metavar="RESOURCE...",
            parser=str,
            help="What to lock. Each name is a mutex, unless --permits, --rate or --pool says "
            "otherwise.",
        ),
    ],
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND", help="The program and its arguments. No shell reads them."
        ),
    ],
    wait: Annotated[
        str | None,
        typer.Option(
            "--wait",
            "--timeout",
            "-w",
            metavar="TIME",
            help="Give up if the lock is not granted within this time. Default: wait for ever.",
        ),
    ] = None,
    nonblock: Annotated[
        bool, typer.Option("--nonblock", "--nb", help="Give up unless the lock is free.")
    ] = False,
    conflict_exit_code: Annotated[
        int,
        typer.Option(
            "--conflict-exit-code",
            "-E",
            min=0,
            max=255,
            metavar="N",
            help="The exit status on giving up.",
        ),
    ] = 1,
    pool: lock_options.IsPool = False,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            help="With --pool: a label that every member taken must have. May be repeated.",
        ),
    ] = None,
    member: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE,...",
            help="With --pool: take a member with these labels, or any member if the value is "
            "empty. Repeat it to take several together.",
        ),
    ] = None,
    same: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="With --pool: a label whose value must be the same on all the members. May be "
            "repeated.",
        ),
    ] = None,
    permits: Annotated[
        list[str] | None,
        typer.Option(metavar="[RESOURCE=]N", help="RESOURCE names a semaphore of N permits."),
    ] = None,
    rate: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[RESOURCE=]N[/TIME]",
            help="RESOURCE names a rate limit of N tokens in each TIME, such as 50/1m, or in each "
            "second. Tokens are taken last, once any locks are held.",
        ),
    ] = None,
    burst: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[RESOURCE=]N",
            help="With --rate: how many tokens the limit can save up. Default: one second's "
            "tokens.",
        ),
    ] = None,
    count: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[RESOURCE=]N", help="How many permits, members or tokens to take. Default: 1."
        ),
    ] = None,
    shared: Annotated[
        bool,
        typer.Option("--shared", "-s", help="Hold each mutex as a reader, beside other readers."),
    ] = False,
    shared_for: Annotated[
        list[str] | None,
        typer.Option(metavar="RESOURCE", help="Hold only this mutex as a reader. May be repeated."),
    ] = None,
    priority: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=FIRST_PRIORITY,
            max=LAST_PRIORITY,
            help="The priority in the queue: 1 goes first, and 5 last.",
        ),
    ] = DEFAULT_PRIORITY,
    unlock_timeout: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="End the lease, and stop the command, this long after the grant. Default: no "
            "limit.",
        ),
    ] = None,
    grace: Annotated[
        str,
        typer.Option(
            metavar="TIME",
            help="The time from SIGTERM to SIGKILL when the command has to be stopped.",
        ),
    ] = str(DEFAULT_GRACE_SECONDS),
    patience: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Keep the lease for this long after the last heartbeat, as in an outage of the "
            "server. If this machine dies, the lock stays taken for as long. Default: 20 s.",
        ),
    ] = None,
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Print nothing about waiting or giving up.")
    ] = False,
) -> None:
    """Run a command while holding one lock or several.

    The command runs with all its locks or not at all. If a lease is lost, the command and its
    descendants are stopped before the lock moves on. This needs a POSIX system.

    TIME is seconds, or a duration such as 1h30m. An option that takes `[RESOURCE=]N` applies to
    every resource unless it names one, and may be repeated. There is no -n, which means --nonblock
    to flock(1) and --namespace to Temporal.

    \b
    Variable that the command gets:
      TEMPORAL_THREADS_LOCK_NAMESPACE         The lock namespace.
      TEMPORAL_THREADS_LOCK_RESOURCE          The resource, or the member.
      TEMPORAL_THREADS_LOCK_TOKEN             The fencing token.
      TEMPORAL_THREADS_LOCK_PREVIOUS_OUTCOME  How the previous lease ended:
                                              `released`, `lost`, or empty
                                              if the lock does not know.
      TEMPORAL_THREADS_LOCK_LEASES            The number of leases.
      TEMPORAL_THREADS_LOCKS_HELD             Lets a nested request for a
                                              held lock be refused at once.

    The variables for the resource, the token and the previous outcome describe the first lease.
    Each lease also has its own, with the suffix `_1`, `_2` and so on, in the order in which you
    named the resources. A nested `lock run` sets them all anew.

    \b
    Exit status:
      the command's  It ran under the lock. Death by signal N gives 128 + N.
      1              The lock was not granted in time. -E changes this status.
      2              The command line is wrong, as when a name is empty or is
                     in use for another kind of lock.
      69             No server answered, the lock refused the request, the
                     request was in a deadlock, or the watchdog process died.
      75             A lease was lost, and the command was stopped.
      126, 127       The command is not executable, or was not found.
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
