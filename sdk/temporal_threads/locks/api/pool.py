"""The resource pool."""

from __future__ import annotations

from collections.abc import Coroutine, Iterable, Mapping, Sequence, Set
from typing import Any

from temporalio import workflow
from temporalio.client import Client

from temporal_threads.client.lookup import plain_client
from temporal_threads.errors import LimitError, LockError
from temporal_threads.locks.api.base import BaseLock, terms_of
from temporal_threads.locks.delivery.members import change_members, wait_until_changed
from temporal_threads.locks.delivery.messages import UNSERVED_QUEUE, delivery_of
from temporal_threads.locks.in_process.hosting import plugin_of, serving_locks
from temporal_threads.locks.in_workflow.outbox import LockOutbox
from temporal_threads.locks.lease import Acquisition, Lease
from temporal_threads.locks.lease_group import LeaseGroup
from temporal_threads.locks.protocol import (
    DEFAULT_GRACE_SECONDS,
    LAB_VERSION,
    VERSION,
    Address,
    fit,
)
from temporal_threads.locks.protocol.terms import DEFAULT_PRIORITY, MAX_GROUP_SIZE
from temporal_threads.locks.status.results import LockStatus
from temporal_threads.proto.locks_pb2 import Drain, Group, Member, Request
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.run import current_run
from temporal_threads.runtime.waiting import wait_deferring_cancel

MAX_TEXT_BYTES = 1_000
MAX_LABELS = 100
MAX_REASON_BYTES = 500


class ResourcePool(BaseLock):
    """A set of resources, called members, each of which is leased to one holder at a time.

    A lease on a member is also a lease on the same name in ``Mutex(namespace)``, with the same
    fencing tokens. So callers of the pool, callers of the mutex and other pools with that member
    all exclude one another. Give them all one ``lock_task_queue``: only a pool that has a lock host
    can give a member's mutex back.

    A caller that locks a member directly waits for the pool's present holder, and not for the
    pool's whole queue. If it is already waiting, it gets one turn after that holder, whatever the
    priorities. The pool queues for the member's mutex with the priority of its most urgent waiter,
    and meanwhile grants whichever matching member comes free first.

    Members count towards the 1.9 MB of a lock's queue. With short names they take about 450 bytes
    each, so about 4,000 fit. A pool that they have filled still has 59 KB for its holders and
    waiters.

    Args:
        namespace: The lock namespace, which keeps these names apart from others. It cannot contain
            a colon.
        name: The name of the pool.
        client: A connected client. Scripts and activities must pass it, and workflow code must not.
    """

    def __init__(self, namespace: str, name: str, *, client: Client | None = None) -> None:
        super().__init__(namespace, client=client)
        self.name = name
        """The name of the pool."""
        self._address = Address("pool", namespace, name)

    def __repr__(self) -> str:
        return f"ResourcePool({self.namespace!r}, {self.name!r})"

    async def add(self, resource: str, *, labels: Mapping[str, str] | None = None) -> None:
        """Make ``resource`` a member until it is removed.

        Adding a member again replaces its labels, and leaves it drained if it was.

        Args:
            resource: The member's name, of 1 to 1,000 bytes.
            labels: What callers can choose it by: up to 100 labels, of 1,000 bytes in all.

        Raises:
            LimitError: The pool is full.
        """
        await self.add_all([resource], labels=labels)

    async def add_all(
        self, resources: Iterable[str], *, labels: Mapping[str, str] | None = None
    ) -> None:
        """Add each of ``resources`` with these labels, in fewer calls than ``add`` would take.

        Raises:
            LimitError: The pool has filled up. It keeps the members that fit, and the message says
                how many those are and names the first that did not.
        """
        self._check_namespace()
        checked = _checked_labels(labels)
        await self._change_members(
            [
                Member(name=name, labels=checked, mutex_id=self._address.member(name).lock_id)
                for name in _checked_names(resources)
            ]
        )

    async def remove(self, resource: str) -> None:
        """Take ``resource`` out of the pool, and forget its labels and any drain.

        Its holder may finish. Removing a resource that is not a member does nothing.
        """
        await self.remove_all([resource])

    async def remove_all(self, resources: Iterable[str]) -> None:
        """Remove each of ``resources``, as ``remove`` does."""
        await self._change_members(
            [Member(name=name, remove=True) for name in _checked_names(resources)]
        )

    async def drain(self, resource: str, *, reason: str = "", by: str | None = None) -> None:
        """Grant the member ``resource`` to nobody until it is restored, even if it is added again.

        It keeps its labels, and its holder may finish. Its mutex can still be locked directly, and
        other pools still grant it. A second drain replaces the first only if it gives a reason.

        This waits up to 30 s for the pool to confirm. After that a workflow logs a warning and goes
        on. The change still takes effect once a lock host serves the pool.

        Args:
            resource: The member's name.
            reason: Why it is drained, in up to 500 bytes. The pool's status shows this.
            by: Who drained it, in up to 500 bytes. The default is the workflow's ID, or the
                client's identity.

        Raises:
            LockError: The pool has no such member, or a script or an activity had no confirmation
                within 30 s.
        """
        if by is None:
            client = self._checked_client()
            by = fit(client.identity if client else workflow.info().workflow_id)
        drain = Drain(by=_checked_note(by, "by"), reason=_checked_note(reason, "reason"))
        await self._change_drain(Member(name=_checked_name(resource), drain=drain), "drain")

    async def restore(self, resource: str) -> None:
        """Grant a drained member again. This waits for the pool to confirm, as ``drain`` does.

        Raises:
            LockError: The pool has no such member, or a script or an activity had no confirmation
                within 30 s.
        """
        await self._change_drain(Member(name=_checked_name(resource), restore=True), "restore")

    def acquire(
        self,
        unlock_timeout: Duration | None,
        *,
        labels: Mapping[str, str] | None = None,
        priority: int = DEFAULT_PRIORITY,
        wait_timeout: Duration | None = None,
        grace: Duration = DEFAULT_GRACE_SECONDS,
        patience: Duration | None = None,
        carry: bool = False,
    ) -> Acquisition[Lease]:
        """Wait for a lease on a member that has all of ``labels``.

        ``lease.resource`` names the member. A free member goes to the first waiter that it matches,
        and a request that no member matches waits for one to be added. Of several free members, the
        pool prefers one that it has used within the last minute, which is quicker to grant.

        The other arguments and errors are those of ``Mutex.lock``.

        Raises:
            DeadlockError: The caller already holds every matching member, or was in another
                deadlock.
        """
        terms = _terms(unlock_timeout, grace, carry, labels, priority)
        return self._wait(self._address, terms, wait_timeout, patience)

    def acquire_all(
        self,
        labels: Sequence[Mapping[str, str]],
        unlock_timeout: Duration | None,
        *,
        same: Sequence[str] = (),
        priority: int = DEFAULT_PRIORITY,
        wait_timeout: Duration | None = None,
        grace: Duration = DEFAULT_GRACE_SECONDS,
        patience: Duration | None = None,
        carry: bool = False,
    ) -> Acquisition[LeaseGroup]:
        """Wait for several members, which are granted at one moment or not at all.

        While the request waits, it reserves its free members against the pool's later and less
        urgent requests, which therefore cannot starve it. It reserves nothing if no members could
        serve it, or only members that an earlier request waits for.

        If somebody wants a reserved member's mutex, directly or through another pool, the pool
        gives that mutex back. From then on the request reserves its members one by one, in the
        order of their locks' workflow IDs. After the third time, the pool may keep the mutex for as
        long again as the request has waited, so direct callers cannot starve the request either.

        The other arguments and errors are those of ``Mutex.lock``.

        Args:
            labels: The labels of each member that is wanted, for 1 to 50 members. Each entry gets a
                different member.
            same: The names of labels that all the members must have, with equal values.

        Returns:
            A request that gives the leases in the order of ``labels``.
        """
        if isinstance(labels, str) or not isinstance(labels, Sequence):
            raise TypeError(
                "acquire_all takes a list with the labels of each member, as in "
                f'[{{"kind": "phone"}}, {{"kind": "host"}}], not {labels!r}'
            )
        if not 0 < len(labels) <= MAX_GROUP_SIZE:
            raise ValueError(f"acquire_all takes 1 to {MAX_GROUP_SIZE} members, not {len(labels)}")
        parts = [_terms(unlock_timeout, grace, carry, each, priority) for each in labels]
        shared_names = _checked_same(same, parts)
        for index, terms in enumerate(parts):
            terms.group.CopyFrom(Group(index=index, size=len(parts), same=shared_names))
        call = self._call(self._address, parts, wait_timeout, patience)

        async def acquire() -> LeaseGroup:
            return LeaseGroup(await call.leases())

        return Acquisition(acquire)

    def try_acquire(
        self,
        unlock_timeout: Duration | None,
        *,
        labels: Mapping[str, str] | None = None,
        grace: Duration = DEFAULT_GRACE_SECONDS,
        patience: Duration | None = None,
        carry: bool = False,
    ) -> Coroutine[Any, Any, Lease | None]:
        """Return a lease as ``await acquire(...)`` does, or None if no matching member is free.

        Raises:
            LockTimeoutError: The pool did not answer within 30 s.
        """
        return self._try(self._address, _terms(unlock_timeout, grace, carry, labels), patience)

    async def status(self) -> LockStatus:
        """Return the members, their holders and the waiters, as ``Mutex.status`` does."""
        return await self._status(self._address)

    async def _change_drain(self, change: Member, verb: str) -> None:
        change.version = LAB_VERSION
        action = f"{verb} {change.name!r} in pool {self.name!r}"
        await self._change_setting(delivery_of(self._address, change), action, change.name)

    async def _change_members(self, members: list[Member]) -> None:
        for member in members:
            member.version = VERSION
        deliveries = [delivery_of(self._address, member) for member in members]
        if (client := self._checked_client()) is None:
            run = current_run()
            sent = [run.part(LockOutbox).deliver(delivery) for delivery in deliveries]
            refusals = [await wait_deferring_cancel(run, each) for each in sent]
        else:
            plugin, plain = plugin_of(client), plain_client(client)
            async with serving_locks(client) as queue:
                refusals = await change_members(plain, queue, deliveries, plugin.tuning)
                if plugin.host_locks and any(member.remove for member in members):
                    await wait_until_changed(plain, self._address.lock_id, plugin.tuning)
        for member, refusal in zip(members, refusals, strict=True):
            if refusal:
                raise self._error(member, refusal, refusals)

    def _error(self, member: Member, refusal: str, refusals: list[str]) -> Exception:
        if refusal.startswith(UNSERVED_QUEUE):
            return LockError(
                f"cannot change pool {self.name!r}: {refusal}",
                resource=self.name,
                non_retryable=True,
            )
        message = (
            f"pool {self.name!r} cannot take {member.name!r}: {refusal}. Remove members, or "
            "split the pool"
        )
        if added := refusals.count(""):
            message += (
                f". It took {added:,} of these {len(refusals):,}, and `pool status` shows which"
            )
        return LimitError(message, limit="pool_members")


def _terms(
    unlock_timeout: Duration | None,
    grace: Duration,
    carry: bool,
    labels: Mapping[str, str] | None,
    priority: int = DEFAULT_PRIORITY,
) -> Request:
    terms = terms_of(unlock_timeout, grace, carry, priority)
    terms.labels.update(_checked_labels(labels))
    return terms


def _checked_same(same: Sequence[str], parts: Sequence[Request]) -> list[str]:
    is_list = isinstance(same, Sequence | Set) and not isinstance(same, str)
    if not is_list or not all(isinstance(name, str) for name in same):
        raise TypeError(f'same must be a list of label names, as in ["rack"], not {same!r}')
    names = sorted(_checked_labels(dict.fromkeys(same, "")))
    for name in names:
        values = sorted({terms.labels[name] for terms in parts if name in terms.labels})
        if len(values) > 1:
            raise ValueError(
                f"no members can have the same {name!r} and also {values[0]!r} and {values[1]!r} "
                "for it, so this is never granted"
            )
    return names


def _checked_note(text: str, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {text!r}")
    if len(text.encode()) > MAX_REASON_BYTES:
        raise ValueError(
            f"{name} may have {MAX_REASON_BYTES} bytes, and has {len(text.encode()):,}"
        )
    return text


def _checked_names(resources: Iterable[str]) -> list[str]:
    if isinstance(resources, str) or not isinstance(resources, Iterable):
        raise TypeError(f"the members must be a list of strings, not {resources!r}")
    names = [_checked_name(resource) for resource in resources]
    # The order of a set differs between processes, and so on replay.
    return sorted(names) if isinstance(resources, Set) else names


def _checked_name(resource: str) -> str:
    if not isinstance(resource, str):
        raise TypeError(f"a pool's member must be a string, not {resource!r}")
    if not 0 < len(resource.encode()) <= MAX_TEXT_BYTES:
        raise ValueError(f"a pool's member needs a name of 1 to {MAX_TEXT_BYTES:,} bytes")
    return resource


def _checked_labels(labels: Mapping[str, str] | None) -> Mapping[str, str]:
    labels = {} if labels is None else labels
    texts = [*labels, *labels.values()] if isinstance(labels, Mapping) else [None]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError(f'labels must map strings to strings, as in {{"os": "linux"}}: {labels!r}')
    if len(labels) > MAX_LABELS or len("".join(map(str, texts)).encode()) > MAX_TEXT_BYTES:
        raise ValueError(f"there may be {MAX_LABELS} labels, of {MAX_TEXT_BYTES:,} bytes in all")
    return labels
