"""The course of ``lock run``: wait for the lock, run the command under it, and release it."""

import asyncio
import errno
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from temporalio.client import Client
from temporalio.service import RPCError

from temporal_threads.cli import output
from temporal_threads.cli.connection import Connection, Session
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.lock_report import LockReport, report_of
from temporal_threads.cli.lock_session import reader_for
from temporal_threads.cli.lock_text import title, why_waiting
from temporal_threads.cli.process.job import FATAL_SIGNALS, JobExit, SupervisedJob
from temporal_threads.errors import LockLostError, LockTimeoutError, ThreadsError
from temporal_threads.locks.in_process.callers import environment_under
from temporal_threads.locks.in_process.hosting import serving_locks
from temporal_threads.locks.in_process.lease import ProcessLease
from temporal_threads.locks.lease import Acquisition, Lease
from temporal_threads.locks.protocol import Address, fit
from temporal_threads.locks.protocol.address import AddressKind

_ENV_PREFIX = "TEMPORAL_THREADS_LOCK_"
_KINDS: tuple[AddressKind, ...] = ("pool", "semaphore", "mutex")

# While it waits, this process reads the lock at intervals that double from the first to the second.
_MIN_POLL_SECONDS = 0.5
_MAX_POLL_SECONDS = 60


@dataclass
class LockedCommand:
    """One run of ``command`` under a lock, which ``request`` asks for.

    A fatal signal withdraws the request while this process waits, and goes to the command while
    that runs. The lock is released only after all the command's processes have ended.
    """

    address: Address
    labels: dict[str, str]
    request: Callable[[Client], Acquisition[Lease]]
    command: list[str]
    job: SupervisedJob
    quiet: bool
    _running: asyncio.Task[JobExit] | None = None
    _interrupted_by: int = 0
    """The first fatal signal that came while the command was not running, or 0."""

    async def run(self, connection: Connection) -> JobExit | None:
        """Return how the command ended, or None if this process gave up waiting for the lock."""
        task = asyncio.create_task(self._lock_and_run(connection))
        for number in FATAL_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                task.get_loop().add_signal_handler(number, self._on_signal, number, task)
        try:
            return await task
        except asyncio.CancelledError:
            if not self._interrupted_by:
                raise
            return JobExit(-self._interrupted_by, overran=False, from_keyboard=False)
        except (CommandError, ThreadsError, RPCError) as error:
            failure = error if isinstance(error, CommandError) else CommandError(str(error))
            # For this command, the usual status of an error means that the lock was taken.
            if failure.status == 1:
                failure.status = os.EX_UNAVAILABLE
            raise failure from None

    def _on_signal(self, number: int, task: asyncio.Task[JobExit | None]) -> None:
        if self._running is not None and not self._running.done():
            self.job.signal(number)
        elif self._interrupted_by:
            os._exit(128 + number)
        else:
            self._interrupted_by = number
            # Once the command has ended, only the release is left, and that should finish.
            if self._running is None:
                task.cancel()

    async def _lock_and_run(self, connection: Connection) -> JobExit | None:
        async with connection.open() as session, serving_locks(session.client):
            if self.address.kind != "pool":
                await self._check_kind(session)
            try:
                lease = await self._acquire(session)
            except LockTimeoutError:
                if not self.quiet:
                    report = await self._read_lock(session)
                    why = f": {why_waiting(report, self.labels)}" if report else ""
                    output.note(f"Gave up on {title(self.address)}{why}")
                return None
            return await self._run_under(lease)

    async def _check_kind(self, session: Session) -> None:
        """Refuse a name that is in use for another kind of lock, which this would not exclude."""
        kind, name = self.address.kind, self.address.resource
        others = [replace(self.address, kind=other) for other in _KINDS if other != kind]
        reader = reader_for(session, serving=True)
        tables = await asyncio.gather(*(reader.read_table(other.lock_id) for other in others))
        for other, table in zip(others, tables, strict=True):
            members = [member.name for member in table.state.members]
            callers = [*table.state.holders, *table.state.waiters]
            # The mutex of a member does exclude the pool's callers.
            if not (members or callers) or (kind == "mutex" and name in members):
                continue
            if other.kind == "pool":
                fix = "use --pool to take any member, or name one member"
            elif other.kind == "semaphore":
                fix = f"use --permits {callers[0].request.permits}, or another name"
            else:
                fix = "leave out --permits, or use another name"
            raise UsageError(
                f"{title(other)} is in use, and a {kind} of that name would not keep its callers "
                f"out: {fix}"
            )

    async def _acquire(self, session: Session) -> ProcessLease:
        """Wait for the lease. If watching the queue fails, withdraw and raise that error."""
        task = asyncio.current_task()
        assert task is not None
        watch = asyncio.create_task(self._watch_queue(session))
        watch.add_done_callback(lambda _: watch.cancelled() or task.cancel())
        try:
            lease = await self.request(session.client)
        except asyncio.CancelledError:
            if watch.done():
                watch.result()
            raise
        finally:
            watch.cancel()
        assert isinstance(lease, ProcessLease)
        return lease

    async def _watch_queue(self, session: Session) -> None:
        """Say whom this process waits for, and say it again whenever the holders have changed."""
        me, pause, announced = fit(session.client.identity), _MIN_POLL_SECONDS, None
        while True:
            await asyncio.sleep(pause)
            pause = min(pause * 2, _MAX_POLL_SECONDS)
            report = await self._read_lock(session)
            waiter = next((w for w in report.waiters if w.who == me), None) if report else None
            if report is None or waiter is None:
                continue
            tokens = [str(holder.token) for holder in report.holders]
            if tokens != announced and not self.quiet:
                announced = tokens
                why = why_waiting(report, self.labels, ahead=report.waiters.index(waiter))
                output.note(f"Waiting for {title(self.address)}: {why}")

    async def _read_lock(self, session: Session) -> LockReport | None:
        """Return the lock's report, or None if it cannot be read just now."""
        plugin = session.plugin
        with suppress(RPCError, ThreadsError):
            report = report_of(await reader_for(session, serving=True).read(self.address))
            # If this process serves the task queue, an unanswered query only means that it is slow.
            served_here = plugin.host_locks and report.task_queue == plugin.lock_task_queue
            return replace(report, served=report.served or served_here)
        return None

    async def _run_under(self, lease: ProcessLease) -> JobExit:
        locked = (
            self.address.member(lease.resource) if self.address.kind == "pool" else self.address
        )
        environment = {
            **os.environ,
            **environment_under(locked, lease.token),
            f"{_ENV_PREFIX}NAMESPACE": self.address.namespace,
            f"{_ENV_PREFIX}RESOURCE": lease.resource,
            f"{_ENV_PREFIX}TOKEN": str(lease.token),
        }
        why = "it could not be confirmed in time"
        try:
            async with lease:
                await lease.watch_validity(self.job.allow_until)
                self._running = asyncio.create_task(self.job.run(self.command, environment))
                try:
                    await asyncio.wait([self._running])
                finally:
                    # A loss cancels the wait above. The watchdog is then already stopping the
                    # command, and the release has to wait until all its processes have ended.
                    await asyncio.wait([self._running])
        except LockLostError:
            why = lease.loss_reason or why
        try:
            outcome = self._running.result() if self._running else None
        except OSError as error:
            # These are a shell's statuses for a missing program and for one that cannot be run.
            status = 127 if error.errno == errno.ENOENT else 126
            message = f"cannot run {self.command[0]}: {error.strerror}"
            raise CommandError(message, status=status) from None
        if outcome is None or outcome.overran:
            raise CommandError(
                f"the lock on {lease.resource} was lost, and the command stopped: {why}",
                status=os.EX_TEMPFAIL,
            )
        return outcome
