"""The course of ``lock run``: wait for the lock, run the command under it, and release it."""

import asyncio
import errno
import math
import os
import re
import signal
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

from temporalio.service import RPCError

from temporal_threads.cli import output
from temporal_threads.cli.connection import Connection, Session
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.lock_session import reader_for
from temporal_threads.cli.lock_text import title, why_waiting
from temporal_threads.cli.process.job import FATAL_SIGNALS, JobExit, SupervisedJob
from temporal_threads.cli.run_request import RunRequest
from temporal_threads.errors import LockLostError, LockTimeoutError, ThreadsError
from temporal_threads.locks.in_process.callers import environment_under
from temporal_threads.locks.in_process.hosting import serving_locks
from temporal_threads.locks.in_process.lease import ProcessLease
from temporal_threads.locks.lease_group import LeaseGroup
from temporal_threads.locks.protocol import Address, fit
from temporal_threads.locks.protocol.address import AddressKind
from temporal_threads.locks.status.results import LockStatus
from temporal_threads.locks.status.summary import status_of
from temporal_threads.locks.table.groups import GROUP_IS_ARRIVING

_ENV_PREFIX = "TEMPORAL_THREADS_LOCK_"
_NUMBERED = re.compile(rf"{_ENV_PREFIX}(RESOURCE|TOKEN|PREVIOUS_OUTCOME)_[0-9]+")
_KINDS: tuple[AddressKind, ...] = ("pool", "semaphore", "mutex", "rate")

# While it waits, this process reads the lock at intervals that double from the first to the second.
_MIN_POLL_SECONDS = 0.5
_MAX_POLL_SECONDS = 60


@dataclass
class LockedCommand:
    """One run of ``command`` under the locks that ``request`` asks for.

    A fatal signal withdraws the request while this process waits, and goes to the command while
    that runs. The locks are released only after all the command's processes have ended.
    """

    request: RunRequest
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
            addresses = self.request.addresses
            await asyncio.gather(
                *(self._check_kind(session, each) for each in addresses if each.kind != "pool")
            )
            leases: list[ProcessLease] = []
            try:
                async with AsyncExitStack() as block:
                    began = time.monotonic()
                    leases = await self._acquire(session, block) if addresses else []
                    await self._take_tokens(session, began)
                    await self._run_under(leases)
            except LockTimeoutError as error:
                if not self.quiet:
                    address = next(
                        (a for a in addresses if self.request.pool or a.resource == error.resource),
                        Address("rate", self.request.namespace, error.resource),
                    )
                    status = await self._read_lock(session, address)
                    why = f": {why_waiting(status, self.request.wants)}" if status else ""
                    output.note(f"Gave up on {title(address)}{why}")
                return None
            except LockLostError as error:
                if not leases:
                    raise CommandError(error.message, status=os.EX_TEMPFAIL) from None
                lost = [each for each in leases if each.resource == error.resource]
                return self._outcome(lost or leases)
            return self._outcome(leases)

    async def _check_kind(self, session: Session, address: Address) -> None:
        """Refuse a name that is in use for another kind of lock, which this would not exclude."""
        kind, name = address.kind, address.resource
        others = [replace(address, kind=other) for other in _KINDS if other != kind]
        reader = reader_for(session, serving=True)
        tables = await asyncio.gather(*(reader.read_table(other.lock_id) for other in others))
        for other, table in zip(others, tables, strict=True):
            members = [member.name for member in table.state.members]
            callers = [*table.state.holders, *table.state.waiters]
            size = table.state.permits or table.state.bucket.terms.burst
            # The mutex of a member does exclude the pool's callers.
            if not (members or callers or size) or (kind == "mutex" and name in members):
                continue
            if other.kind == "pool":
                fix = "use --pool to take any member, or name one member"
            elif other.kind == "rate":
                fix = "add --rate to take its tokens, or use another name"
            elif other.kind == "semaphore":
                fix = f"use --permits {size or callers[0].request.permits}, or another name"
            else:
                fix = "leave out --permits, or use another name"
            raise UsageError(
                f"{title(other)} is in use, and a {kind} of that name would not keep its callers "
                f"out: {fix}"
            )

    async def _acquire(self, session: Session, block: AsyncExitStack) -> list[ProcessLease]:
        """Wait for the leases, and hold them until ``block`` ends.

        If watching the queue fails, withdraw and raise that error.
        """
        task = asyncio.current_task()
        assert task is not None
        watch = asyncio.create_task(self._watch_queues(session))
        watch.add_done_callback(lambda _: watch.cancelled() or task.cancel())
        try:
            held: object = await block.enter_async_context(self.request.make(session.client))
        except asyncio.CancelledError:
            if watch.done():
                watch.result()
            raise
        finally:
            watch.cancel()
        leases = held if isinstance(held, LeaseGroup) else [held]
        return [lease for lease in leases if isinstance(lease, ProcessLease)]

    async def _take_tokens(self, session: Session, began: float) -> None:
        """Take tokens last, so that they are used at once. ``--wait`` counts from ``began``."""
        terms = self.request.terms
        for limit, count in self.request.takes(session.client):
            if await limit.try_take(count, priority=terms["priority"]):
                continue
            wait = terms.get("wait_timeout")
            left = None if wait is None else max(wait - (time.monotonic() - began), 0)
            if left != 0 and not self.quiet:
                output.note(f"Waiting for {title(Address('rate', limit.namespace, limit.name))}")
            await limit.take(count, priority=terms["priority"], wait_timeout=left)

    async def _watch_queues(self, session: Session) -> None:
        """Say whom this process waits for, and say it again whenever the holders have changed."""
        me, pause, announced = fit(session.client.identity), _MIN_POLL_SECONDS, None
        while True:
            await asyncio.sleep(pause)
            pause = min(pause * 2, _MAX_POLL_SECONDS)
            for address in self.request.addresses:
                status = await self._read_lock(session, address)
                queue = [waiter.who for waiter in status.waiters] if status else []
                if status is None or me not in queue:
                    continue
                ahead = queue.index(me)
                if status.waiters[ahead].why == GROUP_IS_ARRIVING:
                    # This passes in a moment, and would take the place of the lasting reason.
                    continue
                holding = address, [holder.token for holder in status.holders]
                if holding != announced and not self.quiet:
                    announced = holding
                    why = why_waiting(status, self.request.wants, ahead=ahead, queued=True)
                    output.note(f"Waiting for {title(address)}: {why}")

    async def _read_lock(self, session: Session, address: Address) -> LockStatus | None:
        """Return the lock's status, or None if it cannot be read just now."""
        plugin = session.plugin
        with suppress(RPCError, ThreadsError):
            status = status_of(await reader_for(session, serving=True).read(address))
            # If this process serves the task queue, an unanswered query only means that it is slow.
            served_here = plugin.host_locks and status.task_queue == plugin.lock_task_queue
            return replace(status, served=status.served or served_here)
        return None

    async def _run_under(self, leases: Sequence[ProcessLease]) -> None:
        """Run the command for as long as every lease is valid."""
        valid_until: dict[ProcessLease, float] = {}

        def note_validity(lease: ProcessLease, until: float) -> None:
            valid_until[lease] = until
            self.job.allow_until(min(valid_until.values()))

        if not leases:
            # The command has only taken tokens, which it cannot lose.
            self.job.allow_until(math.inf)
        for lease in leases:
            await lease.watch_validity(partial(note_validity, lease))
        self._running = asyncio.create_task(self.job.run(self.command, self._environment(leases)))
        try:
            await asyncio.wait([self._running])
        finally:
            # Each loss cancels this task. The watchdog is then already stopping the command, and
            # the releases have to wait until all its processes have ended.
            while not self._running.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([self._running])

    def _environment(self, leases: Sequence[ProcessLease]) -> dict[str, str]:
        """Give the command's variables. The numbered ones of an outer ``lock run`` are dropped."""
        addresses = self.request.addresses
        if self.request.pool:
            addresses = [addresses[0].member(lease.resource) for lease in leases]
        environment = {
            **{name: text for name, text in os.environ.items() if not _NUMBERED.fullmatch(name)},
            **environment_under(zip(addresses, (lease.token for lease in leases), strict=True)),
            f"{_ENV_PREFIX}NAMESPACE": self.request.namespace,
            f"{_ENV_PREFIX}LEASES": str(len(leases)),
        }
        numbered = ((f"_{number}", lease) for number, lease in enumerate(leases, 1))
        for suffix, lease in (*(("", first) for first in leases[:1]), *numbered):
            environment[f"{_ENV_PREFIX}RESOURCE{suffix}"] = lease.resource
            environment[f"{_ENV_PREFIX}TOKEN{suffix}"] = str(lease.token)
            environment[f"{_ENV_PREFIX}PREVIOUS_OUTCOME{suffix}"] = lease.previous_outcome or ""
        return environment

    def _outcome(self, suspects: Sequence[ProcessLease]) -> JobExit:
        """Give how the command ended. If it was stopped, one of ``suspects`` was lost."""
        try:
            outcome = self._running.result() if self._running else None
        except OSError as error:
            # These are a shell's statuses for a missing program and for one that cannot be run.
            status = 127 if error.errno == errno.ENOENT else 126
            message = f"cannot run {self.command[0]}: {error.strerror}"
            raise CommandError(message, status=status) from None
        if outcome is None or outcome.overran:
            lost = next((lease for lease in suspects if lease.loss_reason), suspects[0])
            why = lost.loss_reason or "it could not be confirmed in time"
            raise CommandError(
                f"the lock on {lost.resource} was lost, and the command stopped: {why}",
                status=os.EX_TEMPFAIL,
            )
        return outcome
