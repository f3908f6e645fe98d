"""Keeping handlers from changing state that continue-as-new is about to throw away.

``workflow.continue_as_new`` takes its arguments at once, but the run lasts until its threads have
ended and its leases are released. Whatever a handler did meanwhile would be lost. So from that call
on, signals are held for the next run's handlers, and updates are refused.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import TypeVar

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.exceptions import ApplicationError
from temporalio.worker import ContinueAsNewInput, HandleSignalInput

from temporal_threads import compat
from temporal_threads.channels.carry.store import BacklogStore
from temporal_threads.proto.threads_pb2 import CarriedSignal
from temporal_threads.runtime.continuation import Continuation, Participant
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import Notifier, WaitQueue, park
from temporal_threads.threads.operator_waits import OperatorWaits
from temporal_threads.threads.tree import LocalTree

T = TypeVar("T")

_REDELIVERED: ContextVar[bool] = ContextVar("temporal_threads_redelivered", default=False)


class HandlerHold(Participant):
    """Stands before the user's signal and update handlers.

    The library's own handlers, which include those of signal channels and interrupts, pass freely.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._store = run.part(BacklogStore)
        self._holding = self._threads_have_ended = False
        self._watchdog: asyncio.Task[None] | None = None
        self._behind = False
        """Whether held signals have yet to reach their handlers, so that new ones must wait."""
        self._waiting: Notifier = WaitQueue()
        self._taken_back: list[CarriedSignal] = []

    def load(self) -> None:
        """Call this after ``BacklogStore.load``."""
        self._behind = bool(self._store.handlers)
        self._store.handlers.when_page_arrives(self._redeliver)

    def run_began(self) -> None:
        """Deliver the previous run's signals once the run method has set up its state."""
        if self._behind:
            # Only the gate's marker is wanted. If this task sent no command, a later update could
            # be merged into it (see compat.task_merging), and would wait for these signals. On
            # replay it would not wait, and its commands would come in another order.
            ReplayGate.HELD_SIGNALS.is_open()
            self._run.loop.call_soon(self._redeliver)

    async def admit_signal(self, input: HandleSignalInput) -> bool:
        """Wait for a signal's turn, and say whether this run may handle it. If not, it is held."""
        if compat.has_raw_signal_handler(input.signal):
            return True
        self._notice_a_replaced_request()
        redelivered = _REDELIVERED.get()
        if not redelivered:
            await self._wait_for_held_signals()
        if not self._must_hold():
            return True
        keep = self._taken_back.append if redelivered else self._store.handlers.append
        keep(_carried(input))
        self._watch_for_stall()
        return False

    async def handle_signal(
        self, input: HandleSignalInput, handle: Callable[[], Awaitable[None]]
    ) -> None:
        if compat.has_raw_signal_handler(input.signal):
            return await handle()
        # It is admitted again, because continue-as-new may have begun while an interceptor had it.
        if not await self.admit_signal(input):
            return
        _REDELIVERED.set(False)
        await handle()
        if self._holding:
            workflow.logger.warning(
                "The handler of signal %r was still running when continue_as_new took its "
                "arguments: use temporal_threads.continue_as_new(lambda: ...) to wait for it",
                input.signal,
            )

    async def handle_update(self, name: str, handle: Callable[[], Awaitable[T]]) -> T:
        self._notice_a_replaced_request()
        await self._wait_for_held_signals()
        if self._must_hold():
            self._watch_for_stall()
            raise ApplicationError(
                f"the workflow is continuing as new, so update {name!r} was not run: send it again",
                type="ContinuingAsNew",
            )
        result = await handle()
        self._notice_a_replaced_request()
        if self._must_hold():
            # To acknowledge it would be to promise that the next run has its effects.
            raise ApplicationError(
                f"update {name!r} ran while the workflow continued as new, so the next run may "
                "lack some of its effects: check before you send it again",
                type="UpdateOutcomeUnknown",
                non_retryable=True,
            )
        return result

    def warn_of_undelivered(self) -> None:
        """Log the previous run's signals that are lost because the workflow has returned."""
        if self._store.handlers:
            workflow.logger.warning("The workflow returned with carried signals still to handle")

    def on_request(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        self._holding = self._run.used
        # Signals that wait for their turn now join the backlog, in their order.
        self._waiting.wake_all(None)
        return request

    def on_withdrawn(self) -> None:
        self._holding = False
        if self._watchdog is not None:
            self._watchdog.cancel()
            self._watchdog = None
        self._put_back()
        if self._store.handlers:
            self._behind = True
            self._redeliver()

    async def settle(self, request: ContinueAsNewInput) -> None:
        self._threads_have_ended = True
        if self._behind:
            # Signals that were just redelivered come back within a step.
            await compat.loop_idle()
            self._put_back()

    def _notice_a_replaced_request(self) -> None:
        """The user's own ``finally`` may have raised, and the run method then have carried on."""
        if not self._holding:
            return
        run_method = self._run.part(LocalTree).top.driver.coroutine
        if run_method is not None and not compat.is_handling(
            run_method, workflow.ContinueAsNewError
        ):
            self._run.part(Continuation).withdraw()

    def _must_hold(self) -> bool:
        return self._holding and ReplayGate.CONTINUE_AS_NEW.is_open()

    async def _wait_for_held_signals(self) -> None:
        if self._behind and not self._holding:
            await park(self._run, [(self._waiting, None)])

    def _put_back(self) -> None:
        self._store.handlers.put_back(self._taken_back)
        self._taken_back = []

    def _redeliver(self) -> None:
        if self._holding:
            return
        backlog, context = self._store.handlers, copy_context()
        context.run(_REDELIVERED.set, True)
        for signal in backlog.take_ready():
            payloads = [*map(Payload.FromString, signal.payloads)]
            headers = {key: Payload.FromString(value) for key, value in signal.headers.items()}
            context.run(compat.deliver_signal, signal.name, payloads, headers)
        if backlog:
            self._store.fetch_next_page(backlog)
        else:
            # This runs after the first step of every handler that was started above.
            self._run.loop.call_soon(self._caught_up)

    def _caught_up(self) -> None:
        if not self._holding:
            self._behind = False
            self._waiting.wake_all(None)

    def _watch_for_stall(self) -> None:
        if self._watchdog is None and not self._threads_have_ended:
            self._watchdog = self._run.spawn_system_task(self._fail_if_stalled())

    async def _fail_if_stalled(self) -> None:
        """A thread may be waiting for the very handler that is being held back."""
        seconds = self._run.settings.tuning.held_signal_seconds
        await self._run.part(OperatorWaits).sleep_undisturbed(seconds)
        await compat.loop_idle()
        self._watchdog = None
        self._notice_a_replaced_request()
        if self._holding and not self._threads_have_ended:
            raise RuntimeError(
                f"continue_as_new has held back signals or updates for {seconds:g} s, while it "
                "waits for threads. Use `await temporal_threads.continue_as_new(lambda: [...])`, "
                "which lets handlers run until the threads have ended, and reset this workflow to "
                "before the call"
            )


def _carried(input: HandleSignalInput) -> CarriedSignal:
    args: Sequence[object] = input.args
    if workflow.get_signal_handler(input.signal) is None:
        args = compat.dynamic_handler_values(args)
    payloads = workflow.payload_converter().to_payloads(args)
    return CarriedSignal(
        name=input.signal,
        payloads=[payload.SerializeToString() for payload in payloads],
        headers={key: value.SerializeToString() for key, value in input.headers.items()},
    )
