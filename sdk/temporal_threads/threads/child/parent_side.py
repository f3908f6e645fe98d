"""The parent's side of a thread that runs as a child workflow.

In the parent's run it is an ordinary thread, whose whole body is ``ChildLink.execute``.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.exceptions import ChildWorkflowError, FailureError
from temporalio.worker import StartChildWorkflowInput

from temporal_threads.errors import LimitError
from temporal_threads.proto.threads_pb2 import FailedThreadState, Pause, ThreadStart
from temporal_threads.runtime import signals, wire
from temporal_threads.runtime.budget import CHILD_END_EVENTS, CHILD_EVENTS, Budget
from temporal_threads.runtime.driver import WaitReason, waiting_for
from temporal_threads.runtime.durations import seconds
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run
from temporal_threads.threads.child.later_runs import retry_headers
from temporal_threads.threads.child.messages import FAILED_STATE_FIELD, PAUSE
from temporal_threads.threads.child.placement import ChildWorkflow, definition_of
from temporal_threads.threads.child.sharing import Shareable, SharedArgument, shared_type
from temporal_threads.threads.failures import own_fields, unpack
from temporal_threads.threads.tree import THREAD_HEADER, AnyThread, LocalTree, scope_of_caller


class ChildLink:
    """Starts one child workflow, passes pauses on to it, and brings back its outcome.

    Making a link checks the call and copies its arguments, but starts nothing. So a whole
    ``spawn_each`` can be refused before any of its threads exists.
    """

    thread: AnyThread
    """The thread that it serves, which ``bind`` sets."""

    def __init__(
        self,
        run: Run,
        fn: Callable[..., object],
        args: Sequence[object],
        placement: ChildWorkflow,
        name: str,
    ) -> None:
        if not isinstance(placement, ChildWorkflow):
            raise TypeError(f"placement must be ChildWorkflow() or None, not {placement!r}")
        self._run = run
        self._definition = definition_of(fn)
        self._placement = placement
        self._has_failure_handler = False
        self._last_pause = Pause()
        self._sending_pause: asyncio.Task[None] | None = None
        self._has_started = False
        self._child_is_running = False
        self._last_interrupt_report = 0, 0
        self._reservation = run.part(Budget).reserve()
        self._workflow_id = placement.id or (
            f"{_first_bytes(run.info.workflow_id, 150)}/{_first_bytes(name, 50)}-{workflow.uuid4()}"
        )
        self._on_child_end: list[Callable[[], object]] = []
        self.shared: list[SharedArgument] = []
        """The arguments that the child shares with this run, by their numbers."""
        self._args = [self._pass(*argument) for argument in self._definition.bind(args).items()]
        self.argument_bytes = sum(arg.payload.ByteSize() for arg in self._args)
        what = f"the arguments of {self._definition.name}()"
        run.part(Budget).check_payload(self.argument_bytes, what)
        self._definition.check_served(run, placement.task_queue)

    def _pass(self, parameter: str, value: object) -> RawValue:
        hint = shared_type(self._definition.hints.get(parameter))
        where = f"{self._definition.name}() runs as a child workflow"
        if hint is None and isinstance(value, Shareable):
            raise TypeError(
                f"{where}, so it needs the type of the values on {value}: annotate its parameter "
                f"as in {parameter}: Channel[int]"
            )
        if hint is None or value is None or not ReplayGate.CHANNEL_ARGUMENTS.is_open():
            return self._copy(parameter, value)
        if not isinstance(value, Shareable):
            raise TypeError(f"{where}, and its {parameter!r} needs a channel, not {value!r:.100}")
        argument = SharedArgument(value, hint)
        if argument not in self.shared:
            self.shared.append(argument)
        return RawValue(value.__child_argument__(self.shared.index(argument), hint))

    def _copy(self, parameter: str, value: object) -> RawValue:
        try:
            sent = self._run.converter(self._workflow_id).to_payload(value)
        except FailureError:
            raise
        except Exception as error:
            raise TypeError(
                f"{self._definition.name}() runs as a child workflow, so its argument "
                f"{parameter!r} must be a value that can be copied; threads and leases belong to "
                f"one workflow run, and a channel has to be an argument of its own: {error}"
            ) from None
        self._definition.check_untyped(parameter, value, sent)
        return RawValue(sent)

    def bind(self, thread: AnyThread, *, has_failure_handler: bool) -> None:
        """Serve ``thread``, and reserve room for the child's events until that thread ends."""
        self.thread = thread
        self._has_failure_handler = has_failure_handler
        self._run.part(ChildLinks).add(self)
        self._reservation.resize(events=CHILD_EVENTS, size=self.argument_bytes)
        thread.when_ended(self._reservation.release)

    @property
    def workflow_id(self) -> str:
        return self._workflow_id

    @property
    def has_started(self) -> bool:
        return self._has_started

    @property
    def child_is_running(self) -> bool:
        return self._child_is_running

    @property
    def pause_is_in_transit(self) -> bool:
        """Whether the latest pause or resume has yet to reach the child's history."""
        return self._sending_pause is not None and not self._sending_pause.done()

    def when_child_ends(self, callback: Callable[[], object]) -> None:
        """Call ``callback`` once, before the thread's failure handler or end."""
        self._on_child_end.append(callback)

    def _prepare_retry(self) -> None:
        """Get ready to start a new child under the same ID, as an operator has asked."""
        what = f"a retry of {self.thread.info}"
        self._run.part(Budget).admit(what, events=CHILD_EVENTS, size=self.argument_bytes)
        self._last_pause = Pause(sequence=self._last_pause.sequence)
        self._last_interrupt_report = 0, 0
        reuse = WorkflowIDReusePolicy
        if self._has_started and self._placement.id_reuse_policy is reuse.REJECT_DUPLICATE:
            # The ID's last run is this thread's own, which has failed.
            self._placement = replace(
                self._placement, id_reuse_policy=reuse.ALLOW_DUPLICATE_FAILED_ONLY
            )

    async def execute(self) -> Any:
        """Run the child workflow, and give its result or raise what its thread raised."""
        args: Sequence[object] = self._args
        if self.thread.retries:
            self._prepare_retry()
        options = {f.name: getattr(self._placement, f.name) for f in fields(self._placement)}
        if self.thread.retries and (start := self.thread.steering.latest_start):
            args, options["memo"] = start.args, {**(options["memo"] or {}), **start.memo}
        options["id"] = self._workflow_id
        for name, value in options.items():
            if name.endswith("_timeout") and value is not None:
                options[name] = timedelta(seconds=seconds(value, name))
        try:
            with waiting_for(self._run, lambda: WaitReason("child_workflow", "its child workflow")):
                return await workflow.execute_child_workflow(
                    self._definition.workflow_type,
                    args=args,
                    result_type=self._definition.hints.get("return"),
                    **options,
                )
        except ChildWorkflowError as wrapper:
            error = self._restore_failed_state(wrapper.cause or wrapper)
        finally:
            self._child_is_running = False
            self.thread.set_interrupted_in_child(False)
            self.thread.driver.set_pausable(True)
            while self._on_child_end and self._run.alive():
                self._on_child_end.pop()()
        raise unpack(error)

    def before_start(self, input: StartChildWorkflowInput) -> StartChildWorkflowInput:
        """Add the header that tells the child which thread it is. The interceptor calls this."""
        # The arguments are about to be in the history, which then counts them itself.
        self._reservation.resize(events=CHILD_EVENTS)
        # If the thread were paused now, it would not learn that there is a child to pause too.
        self.thread.driver.set_pausable(False)
        tree = self.thread.tree
        start = ThreadStart(
            path=self.thread.path,
            name=self.thread.name,
            root_workflow_id=tree.root_workflow_id,
            wants_estate=self._has_failure_handler,
            failure_types=tree.failure_types,
            wants_pauses=True,
            drops_result_over=self._definition.drops_result_over,
        )
        own = {THREAD_HEADER: wire.encode_header(start), **retry_headers(self.thread)}
        return replace(input, headers={**input.headers, **own})

    def after_start(self) -> None:
        """Note that the child is running. The interceptor calls this."""
        self._child_is_running = self._has_started = True
        if not self._has_failure_handler:
            self._args = []
        self._reservation.resize(events=CHILD_END_EVENTS)
        self.thread.driver.set_pausable(True)
        self.update_pause()

    def receive_interrupt_report(self, report: Pause) -> None:
        order = report.attempt, report.sequence
        if report.workflow_id == self._workflow_id and order > self._last_interrupt_report:
            self._last_interrupt_report = order
            self.thread.set_interrupted_in_child(report.paused)

    def update_pause(self) -> None:
        """Tell the child if the thread has been paused or resumed since it was last told."""
        last = self._last_pause
        if self._child_is_running and self.thread.paused != last.paused:
            self._last_pause = Pause(sequence=last.sequence + 1, paused=not last.paused)
            envelope = PAUSE.of(self._last_pause)
            sending = signals.try_send(self._workflow_id, envelope)
            self._sending_pause = self._run.spawn_system_task(sending)

    def _restore_failed_state(self, error: BaseException) -> BaseException:
        """Take over a failed child's variables, for the failure handler, and give its error."""
        sent = (own_fields(error) or {}).get(FAILED_STATE_FIELD)
        if sent is None or error.__cause__ is None:
            return error
        state = wire.decode(sent, FailedThreadState)
        self.thread.continue_numbering(state.spawned)
        if state.cancelled:
            # The child has had the cancel, so the failure handler must not get it again.
            self.thread.driver.take_pending_cancels()
        if state.too_large:
            refusal = LimitError(
                f"{self.thread.info} failed, and its variables are too large to bring to its "
                "failure handler: keep the data in a store, and its key in the variable",
                limit="payload_bytes",
            )
            refusal.__cause__ = unpack(error.__cause__)
            return refusal
        for name in sorted(state.variables):
            cell = self.thread.declare(name, Payload.FromString(state.variables[name]))
            cell.secret = name in state.secret
        return error.__cause__


class ChildLinks:
    """The links of one run's child-workflow threads that have not ended, by the threads' paths."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._by_path: dict[str, ChildLink] = {}
        self._updating_soon = False
        run.part(LocalTree).when_pauses_change(self._update_pauses_soon)

    def add(self, link: ChildLink) -> None:
        path = link.thread.path
        self._by_path[path] = link
        link.thread.when_ended(lambda: self._by_path.pop(path))

    def at(self, path: str) -> ChildLink | None:
        return self._by_path.get(path)

    def receive_interrupt_report(self, report: Pause) -> None:
        if link := self.at(report.path):
            link.receive_interrupt_report(report)

    def of_caller(self) -> ChildLink | None:
        """Give the link that the calling code belongs to, if it is starting a thread's child."""
        return self.at(scope_of_caller(self._run).thread.path)

    def _update_pauses_soon(self) -> None:
        # One pass serves all the changes of this step. Cancelling n threads makes n changes.
        if self._by_path and not self._updating_soon:
            self._updating_soon = True
            self._run.loop.call_soon(self._update_pauses)

    def _update_pauses(self) -> None:
        self._updating_soon = False
        for link in self._by_path.values():
            link.update_pause()


def _first_bytes(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")
