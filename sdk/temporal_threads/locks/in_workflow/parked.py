"""A carried lease, from the end of its block in one run until the same call in the next."""

from __future__ import annotations

import asyncio
from typing import cast

from temporal_threads.locks.in_workflow.request import LeaseCallbacks, LockRequest
from temporal_threads.locks.in_workflow.request_table import RequestTable
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.protocol.address import AddressKind
from temporal_threads.proto.leases_pb2 import CarriedLeases
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.threads.tree import AnyThread, ThreadScope


class ParkedLease:
    """A lease that no code is under. If it is lost, it is released, and keeps the reason.

    It is *outgoing* until its thread has continued as new, and *unclaimed* from then on.
    """

    def __init__(
        self,
        thread: AnyThread,
        request: LockRequest,
        parked_in: ThreadScope | None,
        *,
        work_may_be_running: bool,
    ) -> None:
        """``parked_in`` is the thread's scope at the hand-over, if that was in this run."""
        self.request = request
        self.work_may_be_running = work_may_be_running
        self.loss_reason = ""
        self.callbacks = LeaseCallbacks(self._on_lost, lambda _: None, self._on_work_may_be_running)
        self._thread = thread
        self._parked_in = parked_in

    @property
    def held(self) -> bool:
        return self.request.is_open and not self.loss_reason

    @property
    def is_outgoing(self) -> bool:
        # A thread that starts again in the same run gets a new scope.
        return self._parked_in is self._thread.scope

    @property
    def arguments(self) -> str:
        """The lease's terms, written as the arguments of its call."""
        terms = self.request.message
        timeout = f"{terms.timeout_ms / 1000:.12g}" if terms.timeout_ms else "None"
        words = [f"unlock_timeout={timeout}", f"grace={terms.grace_ms / 1000:.12g}"]
        words += [f"permits={terms.permits}"] if terms.permits else []
        words += [f"count={terms.count}"] if terms.count else []
        words += ["shared=True"] if terms.shared else []
        words += [f"labels={dict(sorted(terms.labels.items()))}"] if terms.labels else []
        in_group = f" in an acquire_all of {terms.group.size}" if terms.group.size else ""
        return ", ".join([*words, "carry=True"]) + in_group

    def matches(self, address: Address, terms: Request) -> bool:
        """Say whether this is the lease that a call asks for, however long that call would wait."""
        return self.request.address == address and _terms(self.request.message) == _terms(terms)

    def occupies(self, address: Address) -> bool:
        """Say whether it holds that lock, which may be the mutex of a pool's member."""
        request = self.request
        return self.held and address.lock_id in (request.address.lock_id, request.grant.mutex_id)

    def release(self) -> asyncio.Future[None]:
        return self.request.release(work_may_be_running=self.work_may_be_running)

    def release_before_thread_ends(self) -> None:
        self._thread.scope.keep_open_until(self.release())

    def saved(self) -> CarriedLeases.Lease:
        request = self.request
        saved = CarriedLeases.Lease(
            kind=request.address.kind,
            namespace=request.address.namespace.encode(errors="surrogatepass"),
            resource=request.address.resource.encode(errors="surrogatepass"),
            request=request.message,
            grant=request.grant,
            custody_number=request.custody_number,
            work_may_be_running=self.work_may_be_running,
            loss_reason=self.loss_reason,
        )
        # After a reset, the next run must be as unable to release the lease as this one is.
        saved.request.run_id = request.holder.run_id
        return saved

    @classmethod
    def restore(cls, top: AnyThread, saved: CarriedLeases.Lease) -> ParkedLease:
        """Take over a lease of the previous run, for this run's top thread."""
        names = (name.decode(errors="surrogatepass") for name in (saved.namespace, saved.resource))
        address = Address(cast(AddressKind, saved.kind), *names)
        request = top.run.part(RequestTable).inherit(address, saved.request)
        request.resume(saved.grant, saved.custody_number)
        parked = cls(top, request, None, work_may_be_running=saved.work_may_be_running)
        if saved.loss_reason:
            # The previous run may have closed before its release was delivered.
            request.note_abandoned()
            parked._on_lost(saved.loss_reason)
        else:
            request.hold(parked.callbacks)
        return parked

    def _on_lost(self, reason: str) -> None:
        self.loss_reason = reason
        self.release_before_thread_ends()

    def _on_work_may_be_running(self) -> None:
        self.work_may_be_running = True


def _terms(request: Request) -> tuple[object, ...]:
    group = request.group
    what = request.permits, request.count, request.shared, dict(request.labels)
    place_in_group = group.index, group.size, list(group.same)
    return request.carry, request.timeout_ms, request.grace_ms, what, place_in_group
