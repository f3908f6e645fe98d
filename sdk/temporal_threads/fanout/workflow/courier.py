"""Getting signals to a fan-out's leader, which may change while they are on their way."""

from __future__ import annotations

import asyncio
from collections import deque
from functools import partial

from temporalio import workflow
from temporalio.exceptions import FailureError

from temporal_threads import compat
from temporal_threads.fanout.names import NEW_LEADER_SIGNAL
from temporal_threads.fanout.workflow.events import EventQueue
from temporal_threads.proto.fanout_pb2 import NewLeader
from temporal_threads.runtime import signals
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.signals import Envelope
from temporal_threads.runtime.waiting import wait_ignoring_cancel
from temporal_threads.threads.scope import Ending


class Courier:
    """A former leader's queue of signals for the leader. It sends one at a time.

    It sends to the latest leader that has announced itself. If that one has handed over since, its
    own courier passes the signal on. If it has closed, the signal goes to this workflow's parent,
    which outlives its children and hears from each new one. A signal is a command, and so arrives
    exactly once.
    """

    def __init__(self, run: Run, events: EventQueue) -> None:
        self._run = run
        self._events = events
        self._queue: deque[Envelope] = deque()
        self._sending: asyncio.Task[None] | None = None
        self._leader_number = 0
        self._supervises = False
        self.leader_id = ""
        """The latest leader that is known, or else the way to it. Empty while there is neither."""
        self.forwards = False
        """Whether this run has stopped leading, so that signals for the leader must go on."""

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def listen(self) -> None:
        NEW_LEADER_SIGNAL.listen(self._on_new_leader)

    def begin_forwarding(self, *, supervises: bool) -> None:
        """Note the hand-over. A run that ``supervises`` is the parent of the next leaders."""
        self.forwards, self._supervises = True, supervises

    def send(self, envelope: Envelope) -> None:
        self._queue.append(envelope)

    def send_next(self) -> None:
        """Put the first signal on its way, unless it is already or there is nowhere to send it."""
        if self._queue and self.leader_id and self._sending is None:
            sending = self._sending = self._run.spawn_system_task(
                signals.send(self.leader_id, self._queue[0])
            )
            on_sent = partial(self._on_sent, sending, self.leader_id)
            sending.add_done_callback(lambda _: self._events.post(on_sent))

    async def return_late_signals(self, ending: Ending) -> bool:
        """Send the parent whatever comes while this run closes. This is the run's last finalizer.

        Closing can take several workflow tasks, as when the holder of a lease has to be warned.
        """
        self.forwards, self.leader_id = True, self._parent_id()
        cancel_came = False
        while ending is not Ending.CUT_SHORT and not cancel_came:
            # A signal of this workflow task may not have reached its handler yet.
            handled = workflow.wait_condition(workflow.all_handlers_finished)
            cancel_came |= await wait_ignoring_cancel(
                self._run, self._run.spawn_system_task(handled)
            )
            self._events.handle_all()
            if not self._queue:
                break
            sending = signals.try_send(self.leader_id, self._queue.popleft())
            cancel_came |= await wait_ignoring_cancel(
                self._run, self._run.spawn_system_task(sending)
            )
        return cancel_came

    def _on_new_leader(self, leader: NewLeader) -> None:
        if leader.number > self._leader_number:
            self._leader_number, self.leader_id = leader.number, leader.workflow_id
            self._events.wake()

    def _on_sent(self, sending: asyncio.Task[None], recipient: str) -> None:
        self._sending = None
        try:
            sending.result()
        except FailureError as error:
            if not compat.says_workflow_not_found(error) or recipient == self._parent_id():
                raise
            if self.leader_id == recipient:
                self.leader_id = "" if self._supervises else self._parent_id()
        else:
            self._queue.popleft()

    def _parent_id(self) -> str:
        assert self._run.info.parent is not None
        return self._run.info.parent.workflow_id
