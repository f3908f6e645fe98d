"""``temporal-threads lock run``: flock(1), across machines."""

import asyncio
import errno
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any

import typer
from temporalio.client import Client
from temporalio.service import RPCError
from typer.core import TyperCommand

from temporal_threads import LockLostError, LockTimeoutError, Mutex, ResourcePool, Semaphore
from temporal_threads.cli import lock_options, options, output
from temporal_threads.cli.connection import Connection, Session
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.lock_options import parse_duration, parse_labels
from temporal_threads.cli.lock_report import Report, report_of, title
from temporal_threads.cli.logs import show_logs
from temporal_threads.cli.process.job import FATAL_SIGNALS, Job, Outcome
from temporal_threads.errors import ThreadsError
from temporal_threads.locks.admin import Admin
from temporal_threads.locks.background import in_background
from temporal_threads.locks.in_process.lease import ProcessLease
from temporal_threads.locks.in_process.proxy import serving
from temporal_threads.locks.lease import Acquisition
from temporal_threads.locks.protocol import DEFAULT_GRACE_SECONDS, Address, fit

VARIABLES = "TEMPORAL_THREADS_LOCK_"

# The lock waits this much longer than the command is given, for SIGKILL to take effect.
_KILL_SECONDS = 2
_FIRST_LOOK_SECONDS = 0.5
_LAST_LOOK_SECONDS = 60


class RunCommand(TyperCommand):
    """Insists on ``--``: with a name left out, the program's would be locked in its place."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = list(args)
        rest = super().parse_args(ctx, args)
        if typed[-len(ctx.params["command"]) - 1] != "--":
            raise UsageError("the form is: lock run NAMESPACE RESOURCE -- COMMAND [ARGUMENT]...")
        return rest


# Without -n, which to flock(1)'s users means --nonblock.
_Namespace = Annotated[
    str | None, typer.Option(metavar="NAME", help="Overrides TEMPORAL_NAMESPACE.")
]


@options.connects(namespace=_Namespace)
def run(
    connection: Connection,
    lock_namespace: lock_options.LockNamespace,
    resource: lock_options.Resource,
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
    permits: Annotated[
        int | None, typer.Option(metavar="N", help="RESOURCE names a semaphore that N may hold.")
    ] = None,
    unlock_timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop the command after this long.")
    ] = None,
    grace: Annotated[
        str, typer.Option(metavar="TIME", help="From SIGTERM to SIGKILL, when it is stopped.")
    ] = str(DEFAULT_GRACE_SECONDS),
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Say nothing of waiting or giving up.")
    ] = False,
) -> None:
    """Run a command while holding a lock, and exit with its status.

    TIME is seconds, or a duration such as 1h30m. The command finds its lease in
    TEMPORAL_THREADS_LOCK_RESOURCE and TEMPORAL_THREADS_LOCK_TOKEN. If the lock is lost, its
    process group is stopped before the lock moves on, and the status is 75.
    """
    if nonblock and wait is not None:
        raise UsageError("give --nonblock or --wait, not both")
    if pool and permits is not None:
        raise UsageError("give --pool or --permits, not both")
    if label and not pool:
        raise UsageError("--label chooses among a pool's members: add --pool")
    labels, stop_within = parse_labels(label), parse_duration(grace, "--grace")
    hold = None
    if unlock_timeout is not None:
        hold = parse_duration(unlock_timeout, "--unlock-timeout", positive=True)
    terms: dict[str, Any] = {"grace": stop_within + _KILL_SECONDS}
    if nonblock or wait is not None:
        terms["wait_timeout"] = 0 if wait is None else parse_duration(wait, "--wait")

    def ask(client: Client | None) -> Acquisition:
        if pool:
            members = ResourcePool(lock_namespace, resource, client=client)
            return members.acquire(hold, labels=labels, **terms)
        if permits is not None:
            semaphore = Semaphore(lock_namespace, client=client)
            return semaphore.acquire(resource, hold, permits=permits, **terms)
        return Mutex(lock_namespace, client=client).lock(resource, hold, **terms)

    try:
        ask(None)  # Checks the terms. Nothing is asked until it is awaited.
    except ValueError as error:
        raise UsageError(str(error)) from None
    kind: Any = "pool" if pool else "mutex" if permits is None else "semaphore"
    show_logs(brief=True)
    with Job(stop_within) as job:
        errand = _Errand(Address(kind, lock_namespace, resource), labels, ask, command, job, quiet)
        outcome = asyncio.run(errand.carry_out(connection))
    if outcome is None:
        raise typer.Exit(conflict_exit_code)
    _exit_as(outcome)


def _exit_as(outcome: Outcome) -> None:
    number = -outcome.returncode
    if outcome.from_keyboard or number == signal.SIGINT:
        # A shell goes on with its loop or script unless its child dies of the Ctrl-C.
        signal.signal(number, signal.SIG_DFL if number == signal.SIGINT else signal.SIG_IGN)
        os.kill(0 if outcome.from_keyboard else os.getpid(), number)
    raise typer.Exit(128 + number if number > 0 else outcome.returncode)


@dataclass
class _Errand:
    address: Address
    labels: dict[str, str]
    ask: Callable[[Client], Acquisition]
    command: list[str]
    job: Job
    quiet: bool
    _running: asyncio.Task[Outcome] | None = None
    _interrupted_by: int = 0

    async def carry_out(self, connection: Connection) -> Outcome | None:
        """None if it gave up waiting."""
        task = asyncio.create_task(self._connect(connection))
        for number in FATAL_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                task.get_loop().add_signal_handler(number, self._on_signal, number, task)
        try:
            return await task
        except asyncio.CancelledError:
            if not self._interrupted_by:
                raise
            return Outcome(-self._interrupted_by, overran=False, from_keyboard=False)
        except (CommandError, ThreadsError, RPCError) as error:
            failure = error if isinstance(error, CommandError) else CommandError(str(error))
            # The usual status would pass for a conflict.
            if failure.status == 1:
                failure.status = os.EX_UNAVAILABLE
            raise failure from None

    def _on_signal(self, number: int, task: asyncio.Task[Any]) -> None:
        if self._running is not None and not self._running.done():
            self.job.signal(number)
        elif self._interrupted_by:
            os._exit(128 + number)
        else:
            self._interrupted_by = number
            # Once the command has ended, only the release is left, and that should finish.
            if self._running is None:
                task.cancel()

    async def _connect(self, connection: Connection) -> Outcome | None:
        async with connection.open() as session, serving(session.client):
            try:
                lease = await self._acquire(session)
            except LockTimeoutError:
                if not self.quiet:
                    report = await self._look(session)
                    why = f": {report.obstacle(self.labels)}" if report else ""
                    output.note(f"Gave up on {title(self.address)}{why}")
                return None
            return await self._run_under(lease)

    async def _acquire(self, session: Session) -> ProcessLease:
        task = asyncio.current_task()
        assert task is not None
        watch = asyncio.create_task(self._watch_queue(session))
        watch.add_done_callback(lambda _: watch.cancelled() or task.cancel())
        try:
            lease = await self.ask(session.client)
        except asyncio.CancelledError:
            if watch.done():
                watch.result()
            raise
        finally:
            watch.cancel()
        assert isinstance(lease, ProcessLease)
        return lease

    async def _watch_queue(self, session: Session) -> None:
        """Say whom this process waits for, whenever that is found to have changed."""
        me, pause, said = fit(session.client.identity), _FIRST_LOOK_SECONDS, None
        while True:
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LAST_LOOK_SECONDS)
            report = await self._look(session)
            waiter = next((w for w in report.waiters if w.who == me), None) if report else None
            if report is None or waiter is None:
                continue
            tokens = [str(holder.token) for holder in report.holders]
            if self.address.kind == "mutex" and os.environ.get(f"{VARIABLES}TOKEN") in tokens:
                raise CommandError(
                    f"{title(self.address)} is held by the `lock run` round this one, so this "
                    "would wait for ever: locks are not reentrant"
                )
            if tokens != said and not self.quiet:
                said = tokens
                why = report.obstacle(self.labels, report.waiters.index(waiter))
                output.note(f"Waiting for {title(self.address)}: {why}")

    async def _look(self, session: Session) -> Report | None:
        plugin = session.plugin
        admin = Admin(session.client, plugin.lock_task_queue, hosted=plugin.host_locks)
        with suppress(RPCError, ThreadsError):
            report = report_of(await admin.read(self.address))
            # This process may be that worker, and only slow to answer.
            ours = plugin.host_locks and report.task_queue == plugin.lock_task_queue
            return replace(report, served=report.served or ours)
        return None

    async def _run_under(self, lease: ProcessLease) -> Outcome:
        environment = {
            **os.environ,
            f"{VARIABLES}NAMESPACE": self.address.namespace,
            f"{VARIABLES}RESOURCE": lease.resource,
            f"{VARIABLES}TOKEN": str(lease.token),
        }
        why = "it could not be confirmed in time"
        try:
            async with lease:
                await in_background(lease.proxy.report_to(self.job.allow_until))
                self._running = asyncio.create_task(self.job.run(self.command, environment))
                try:
                    await asyncio.wait([self._running])
                finally:
                    # A loss has reached the watchdog, and the release must follow the group's end.
                    await asyncio.wait([self._running])
        except LockLostError:
            why = lease.proxy.lost or why
        try:
            outcome = self._running.result() if self._running else None
        except OSError as error:
            status = 127 if error.errno == errno.ENOENT else 126
            message = f"cannot run {self.command[0]}: {error.strerror}"
            raise CommandError(message, status=status) from None
        if outcome is None or outcome.overran:
            raise CommandError(
                f"the lock on {lease.resource} was lost, and the command stopped: {why}",
                status=os.EX_TEMPFAIL,
            )
        return outcome
