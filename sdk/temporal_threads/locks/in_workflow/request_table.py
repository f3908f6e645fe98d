"""All of one workflow run's requests to locks, and the timer that they share."""

from __future__ import annotations

import math
from functools import partial
from itertools import count

from temporalio import workflow

from temporal_threads import compat
from temporal_threads.locks import protocol
from temporal_threads.locks.in_workflow import checksums
from temporal_threads.locks.in_workflow.holder import Holder
from temporal_threads.locks.in_workflow.request import GO_HOSTED, LockRequest, RequestState
from temporal_threads.locks.in_workflow.task_boundary import NotedAlarm
from temporal_threads.locks.protocol import Address
from temporal_threads.proto.locks_pb2 import Notice, Release, Request
from temporal_threads.runtime import signals
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import LocalTree

_RANDOM_DIGITS = 24
"""A request's ID has this many random digits, and then the checksum of its terms."""


class RequestTable:
    """The requests that one run has made and that have not closed.

    It gives each request its ID, and passes on the locks' notices, the time and any reset. A grant
    that answers none of its requests is released at once.

    One durable timer serves all the requests. They are also checked whenever workflow time moves,
    before any thread resumes, so that no thread runs under a lease that has expired.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._holder = Holder.of(run)
        self._requests: dict[tuple[str, str], LockRequest] = {}
        """The keys are the lock's ID and the random part of the request's ID."""
        self._other_ids: dict[LockRequest, str] = {}
        """The ID under which the first release, on pure-Python protobuf, would have sent a request.

        A replay cannot tell which of the two IDs was sent, until the lock's first notice names one.
        """
        self._spent_ids: set[str] = set()
        """The IDs in notices that matched no request. No later request may have one of them."""
        self._numbers = count()
        self._next_check = math.inf
        self._alarm = NotedAlarm(run, self._on_alarm)
        self._reset_pending = self._was_reset = False
        compat.on_reset(self._on_reset)

    def ask(self, address: Address, terms: Request) -> LockRequest:
        """Make a request on these terms, and send it to the lock.

        The request leaves before this workflow task commits. If the task fails, its next attempt
        may draw the same random ID for a different request, or get the answer before it has asked.
        So the ID includes a checksum of the terms, and an ID that was answered early is skipped.
        """
        message = self._holder.request_message(terms)
        endings = checksums.checksum(terms), checksums.pure_python_checksum(terms)
        drawn = ""
        while not drawn or any(drawn + ending in self._spent_ids for ending in endings):
            drawn = workflow.uuid4().hex[:_RANDOM_DIGITS]
        message.id, other_id = (drawn + ending for ending in endings)
        request = self._add(self._holder, address, message, other_id)
        request.send()
        return request

    def inherit(self, address: Address, message: Request) -> LockRequest:
        """Take over a request that the previous run has carried to this one. Nothing is sent."""
        request = self._add(Holder.of_carried(self._run, message), address, message, message.id)
        # If the reset was to this run's first task, it came before there was any request to tell.
        self._reset_pending |= self._was_reset
        return request

    def _add(
        self, holder: Holder, address: Address, message: Request, other_id: str
    ) -> LockRequest:
        number = next(self._numbers)
        request = LockRequest(self._run, holder, address, message, self._check_by, number)
        if not self._requests:
            self._run.watch_clock(self._check)
        key = address.lock_id, message.id[:_RANDOM_DIGITS]
        self._requests[key] = request
        self._other_ids[request] = other_id
        request.when_closed(partial(self._remove, key))
        return request

    def on_notice(self, notice: Notice) -> None:
        """Pass a notice on to the request that it names."""
        request = self._requests.get((notice.lock_id, notice.id[:_RANDOM_DIGITS]))
        if request and notice.id in (request.message.id, self._other_ids[request]):
            request.message.id = self._other_ids[request] = notice.id
            request.on_notice(notice)
            return
        self._spent_ids.add(notice.id)
        if notice.kind == Notice.GRANTED:
            # The request was delivered twice, or by a workflow task that then failed.
            release = self._holder.release_message(notice.id)
            release.unused = True
            self._release_unwanted(notice.lock_id, release)

    def on_go_grant(self, release_name: str) -> bool:
        """Handle a Go host's grant. Give False if no request of this run can have caused it.

        Such a grant has only the name of the signal that releases it. As it does not say which lock
        sent it, every waiting request is refused, and each of their locks is sent that signal.
        """
        waiting = [each for each in self._requests.values() if each.state is RequestState.WAITING]
        for request in waiting:
            self._release_unwanted(request.address.lock_id, protocol.GoHostRelease(release_name))
            request.refuse(GO_HOSTED)
        return bool(waiting)

    def _remove(self, key: tuple[str, str]) -> None:
        del self._other_ids[self._requests.pop(key)]
        if not self._requests:
            self._run.unwatch_clock(self._check)

    def _release_unwanted(self, lock_id: str, release: Release | protocol.GoHostRelease) -> None:
        sending = self._run.spawn_system_task(
            signals.try_send(lock_id, protocol.signal_for(release))
        )
        # The server delivers a signal only if its sender is still open when it gets to it.
        self._run.part(LocalTree).top.scope.keep_open_until(sending)

    def _check_by(self, at: float) -> None:
        """Make sure that the requests are checked at workflow time ``at``, or before it."""
        self._next_check = min(self._next_check, at)
        self._alarm.ring_by(self._next_check)

    def _on_alarm(self) -> None:
        self._check()
        self._alarm.ring_by(self._next_check)

    def _on_reset(self) -> None:
        # No workflow code is running at this point, so the requests are told at the next check.
        self._reset_pending, self._was_reset = bool(self._requests), True
        self._run.loop.call_soon(self._check)

    def _check(self) -> None:
        if self._reset_pending:
            self._reset_pending = False
            for request in list(self._requests.values()):
                request.on_reset()
        now = workflow.time()
        if now >= self._next_check:
            self._next_check = math.inf
            for request in list(self._requests.values()):
                request.check_time(now)
            times = (request.next_check for request in self._requests.values())
            self._check_by(min(times, default=math.inf))
