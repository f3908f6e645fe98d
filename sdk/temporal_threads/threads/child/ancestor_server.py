"""Answering the requests of child-workflow threads, or passing them further up."""

from __future__ import annotations

from collections.abc import Callable

from temporalio.api.common.v1 import Payload
from temporalio.exceptions import FailureError

from temporal_threads.errors import LimitError
from temporal_threads.proto.threads_pb2 import AncestorReply, AncestorRequest
from temporal_threads.runtime import signals
from temporal_threads.runtime.budget import SIGNAL_EVENTS, Budget
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run
from temporal_threads.threads.child.ancestor_client import (
    DetachedError,
    check_room,
    detached_reply,
    refusal_of,
    send_up,
)
from temporal_threads.threads.child.messages import ANCESTOR_REPLY, NO_VALUE
from temporal_threads.threads.child.parent_side import ChildLinks
from temporal_threads.threads.tree import AnyThread, LocalTree

Service = Callable[[AnyThread, AncestorRequest, Payload], bool]
"""A feature that answers requests.

It is called with the child-workflow thread that a request came up through, the request and its
value. It returns False if nothing in this run owns what the request names. Otherwise it calls
``reply``, now or later, or raises ``LimitError`` to refuse.
"""


class AncestorServer:
    """Offers each request that reaches this run to the services, and sends their replies."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._services: list[Service] = []
        self.on_refusal: Callable[[LimitError], None] = lambda _: None

    def add_service(self, service: Service) -> None:
        self._services.append(service)

    def receive(self, request: AncestorRequest, value: Payload) -> None:
        run = self._run
        link = run.part(ChildLinks).at(request.via)
        from_another = link and request.via_workflow_id not in ("", link.workflow_id)
        try:
            # Some of a channel's steps finish what was accepted earlier, so its service decides.
            if request.operation != AncestorRequest.CHANNELS:
                check_room(run, request)
            if link is None or (from_another and ReplayGate.THREADS.is_open()):
                self.reply(request, detached_reply(request, "its parent no longer waits for it"))
            elif any(serve(link.thread, request, value) for serve in self._services):
                return
            elif run.part(LocalTree).start:
                run.spawn_system_task(self._pass_up(request, value))
            else:
                self.reply(request, AncestorReply(outcome=AncestorReply.UNDECLARED))
        except LimitError as error:
            self.refuse(request, error)

    def reply(
        self,
        request: AncestorRequest,
        reply: AncestorReply,
        value: Payload = NO_VALUE,
        *,
        if_undelivered: Callable[[], None] = lambda: None,
    ) -> None:
        """Send ``reply``, whose ID is filled in here, to the workflow that made ``request``."""
        if request.operation == AncestorRequest.PASS:
            return
        reply.id = request.id
        # Replies may queue for several workflow tasks, and the history has to take them all.
        reservation = self._run.part(Budget).reserve(events=SIGNAL_EVENTS, size=value.ByteSize())

        async def send() -> None:
            try:
                await signals.send(request.caller, ANCESTOR_REPLY.of(reply, value))
            except FailureError:
                if_undelivered()
            reservation.release()

        self._run.spawn_system_task(send())

    def refuse(self, request: AncestorRequest, error: LimitError) -> None:
        self.reply(request, refusal_of(request, error))
        self.on_refusal(error)

    async def _pass_up(self, request: AncestorRequest, value: Payload) -> None:
        try:
            await send_up(self._run, request, value)
        except DetachedError as error:
            self.reply(request, error.reply)
        except LimitError as error:
            self.refuse(request, error)
