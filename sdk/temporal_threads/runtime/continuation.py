"""Continue-as-new, and what features hand on to the next run.

``workflow.continue_as_new`` only raises an exception that holds the request. The run goes on until
that exception has left the run method, which waits for its threads and releases its leases on the
way. Features take part through the methods of ``Participant``, and hand on their state through
``carry_over``.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import NoReturn

from temporalio import workflow
from temporalio.worker import ContinueAsNewInput

from temporal_threads import compat
from temporal_threads.errors import LimitError
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.carry_over import CarryOver
from temporal_threads.runtime.run import Run


class Participant:
    """A feature that has a part in continue-as-new. Each method does nothing by default."""

    settles_last = False
    """Whether it comes after the others, whenever they join."""

    def on_request(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        """Give the request, changed if need be, or raise to refuse it.

        This is called inside ``workflow.continue_as_new``, so threads may still be running and
        leases may still be held.
        """
        return request

    def on_withdrawn(self) -> None:
        """A failure or a cancel has taken the place of the request, so this run goes on."""

    async def settle(self, request: ContinueAsNewInput) -> None:
        """Finish what has to precede ``carry``. Every thread has ended by now."""

    def carry(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        """Give the request with this feature's state in it. No workflow code runs after this."""
        return request


class DeferredContinueAsNew(workflow.ContinueAsNewError):
    """Ends the run method like a request to continue as new. ``request`` is called afterwards."""

    def __init__(self, request: Callable[[], NoReturn]) -> None:
        super().__init__("Continue as new")
        self.request = request


def made_request(exception: workflow.ContinueAsNewError) -> workflow.ContinueAsNewError:
    """Give temporalio's own exception for a request. One that was deferred is made now."""
    if not isinstance(exception, DeferredContinueAsNew):
        return exception
    try:
        exception.request()
    except workflow.ContinueAsNewError as requested:
        return requested


class Continuation:
    """The owner of one run's continue-as-new. It calls participants in the order of joining."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._participants: list[Participant] = []

    def join(self, participant: Participant) -> None:
        self._participants.append(participant)
        self._participants.sort(key=lambda each: each.settles_last)

    def prepare(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        """Give the request to pass on to temporalio, which then raises its exception."""
        for participant in self._participants:
            request = participant.on_request(request)
        self._run.part(CarryOver).note_request(request)
        return request

    def withdraw(self) -> None:
        """Note that another exception has replaced the one that held the request."""
        for participant in self._participants:
            participant.on_withdrawn()

    async def complete(self, exception: workflow.ContinueAsNewError) -> NoReturn:
        """Add the carried state to a request that has left the run method, and raise it again."""
        exception = made_request(exception)
        try:
            await self._add_state(exception)
        except LimitError as error:
            if not self._run.part(CarryOver).has_sections():
                raise
            # The state would end with a failed workflow. A failed task waits for a fixed worker.
            compat.fail_workflow_task(RuntimeError(error.message))
            await asyncio.Future()
        raise exception

    async def _add_state(self, exception: workflow.ContinueAsNewError) -> None:
        request = compat.continue_as_new_request(exception)
        was_cancelled = workflow.cancellation_reason() is not None
        for participant in self._participants:
            await participant.settle(request)
        if not was_cancelled and workflow.cancellation_reason() is not None:
            raise asyncio.CancelledError
        # Nothing may be awaited from here on, or more signals could come and be lost.
        self._run.part(Budget).check_outgoing(request.args, "the arguments of continue-as-new")
        for participant in self._participants:
            compat.amend_continue_as_new(exception, participant.carry)
        compat.amend_continue_as_new(exception, self._run.part(CarryOver).add_to)
