"""Continue-as-new, and what features hand on to the next run.

``workflow.continue_as_new`` only raises an exception that holds the request. The run goes on until
that exception has left the run method, which waits for its threads and releases its leases on the
way. Features take part at three moments, which are the three methods of ``Participant``.
"""

from __future__ import annotations

from temporalio import workflow
from temporalio.worker import ContinueAsNewInput

from temporal_threads import compat
from temporal_threads.runtime.run import Run


class Participant:
    """A feature that has a part in continue-as-new. Each method does nothing by default."""

    def on_request(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        """Give the request, changed if need be, or raise to refuse it.

        This is called inside ``workflow.continue_as_new``, so threads still run and leases are
        still held. The workflow's code may yet catch the exception and go on.
        """
        return request

    async def settle(self) -> None:
        """Finish what has to precede ``carry``. Every thread has ended by now."""

    def carry(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        """Give the request with this feature's state in it. Nothing runs after this."""
        return request


class Continuation:
    """The owner of one run's continue-as-new. It calls participants in the order of joining."""

    def __init__(self, run: Run) -> None:
        self._participants: list[Participant] = []

    def join(self, participant: Participant) -> None:
        self._participants.append(participant)

    def prepare(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        """Give the request to pass on to temporalio, which then raises its exception."""
        for participant in self._participants:
            request = participant.on_request(request)
        return request

    async def complete(self, exception: workflow.ContinueAsNewError) -> None:
        """Put the carried state into the request of an exception that has left the run method."""
        for participant in self._participants:
            await participant.settle()
        # Nothing may be awaited from here on, or more signals could come and be lost.
        for participant in self._participants:
            compat.amend_continue_as_new(exception, participant.carry)
