"""The two ends of a thread that runs as a child workflow.

In the parent it is an ordinary thread whose whole body is ``Link.execute``. In the child it is
the top of that run's tree.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from datetime import timedelta
from typing import Any

from google.protobuf.json_format import MessageToDict
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ChildWorkflowError, FailureError

from temporal_threads import compat
from temporal_threads.errors import FIELDS_KEY, LimitError
from temporal_threads.proto.threads_pb2 import Estate, Pause, ThreadStart
from temporal_threads.runtime import wire
from temporal_threads.runtime.budget import CHILD_EVENTS, END_EVENTS, Budget, size_of
from temporal_threads.runtime.durations import seconds
from temporal_threads.runtime.run import Run
from temporal_threads.threads.cell import Cell
from temporal_threads.threads.child.placement import ChildWorkflow, definition_of
from temporal_threads.threads.failures import own_fields, pack, portable, unpack
from temporal_threads.threads.tree import ThreadNode, Tree

PAUSE_SIGNAL = "temporal-threads.pause"


class Link:
    """The parent's end. Making one checks the call and copies its arguments."""

    thread: ThreadNode[Any]

    def __init__(
        self,
        run: Run,
        fn: Callable[..., Any],
        args: Sequence[Any],
        placement: ChildWorkflow,
        name: str,
    ) -> None:
        if not isinstance(placement, ChildWorkflow):
            raise TypeError(f"placement must be ChildWorkflow() or None, not {placement!r}")
        self._run = run
        self._definition = definition = definition_of(fn)
        self._placement = placement
        self._wants_estate = False
        self._pause = Pause()
        self._started = False
        self._promised = 0, 0
        self.workflow_id = placement.id or (
            f"{_clip(run.info.workflow_id, 150)}/{_clip(name, 50)}-{workflow.uuid4()}"
        )
        converter = run.converter(self.workflow_id)
        self._args = []
        for parameter, value in definition.bind(args).items():
            try:
                sent = converter.to_payload(value)
            except FailureError:
                raise
            except Exception as error:
                raise TypeError(
                    f"{definition.name}() runs as a child workflow, so its argument {parameter!r} "
                    f"must be a value that can be copied; threads, channels and leases belong to "
                    f"one workflow run, and a Variable is what crosses: {error}"
                ) from None
            definition.check_untyped(parameter, value, sent)
            self._args.append(RawValue(sent))
        self.size = size_of(self._args)
        run.part(Budget).check_payload(self.size, f"the arguments of {definition.name}()")
        self._check_registered()

    def _check_registered(self) -> None:
        known = self._run.settings.workflow_types
        if (
            known is not None
            and self._definition.workflow_type not in known
            and self._placement.task_queue in (None, self._run.info.task_queue)
            and not workflow.unsafe.is_replaying()
        ):
            # Not raised: code that caught it would depend on which worker runs it.
            name = self._definition.name
            compat.fail_workflow_task(
                ValueError(
                    f"{name}() is to run as a child workflow, but this worker does not serve it: "
                    f"add {name}.workflow to the worker's workflows"
                )
            )

    def bind(self, thread: ThreadNode[Any], *, wants_estate: bool) -> None:
        self.thread = thread
        self._wants_estate = wants_estate
        thread.link = thread.tree.links[thread.path] = self
        self._promise(CHILD_EVENTS, self.size)
        thread.on_end[self._forget] = None

    def _promise(self, events: int, size: int) -> None:
        """Set what the history has to keep free for this child."""
        budget = self._run.part(Budget)
        budget.promised_events += events - self._promised[0]
        budget.promised_bytes += size - self._promised[1]
        self._promised = events, size

    def _forget(self) -> None:
        del self.thread.tree.links[self.thread.path]
        self._promise(0, 0)

    def header(self) -> ThreadStart:
        tree = self.thread.tree
        return ThreadStart(
            path=self.thread.path,
            name=self.thread.name,
            root_workflow_id=tree.root_workflow_id,
            wants_estate=self._wants_estate,
            failure_types=tree.failure_types,
        )

    def starting(self) -> None:
        """The arguments are about to be in the history, which then counts them itself."""
        self._promise(CHILD_EVENTS, 0)
        # Held still now, it would never learn that there is a child to pass the pause on to.
        self.thread.scope.strand.pausable = False

    def started(self) -> None:
        self._started = True
        self._args = []
        self._promise(END_EVENTS, 0)
        self.thread.scope.strand.pausable = True
        self.send_pause()

    async def execute(self) -> Any:
        options = {f.name: getattr(self._placement, f.name) for f in fields(self._placement)}
        options["id"] = self.workflow_id
        for name, value in options.items():
            if name.endswith("_timeout") and value is not None:
                options[name] = timedelta(seconds=seconds(value, name))
        try:
            return await workflow.execute_child_workflow(
                self._definition.workflow_type,
                args=self._args,
                result_type=self._definition.hints.get("return"),
                **options,
            )
        except ChildWorkflowError as wrapper:
            error = self._inherit(wrapper.cause or wrapper)
        finally:
            self._started = False
            self.thread.scope.strand.pausable = True
        raise unpack(error)

    def _inherit(self, error: BaseException) -> BaseException:
        """Take over a failed child's variables, so that its failure handler here sees them."""
        estate = (own_fields(error) or {}).get("estate")
        if estate is None or error.__cause__ is None:
            return error
        left = wire.decode(estate, Estate)
        self.thread.spawned = left.spawned
        if left.cancelled:
            self.thread.scope.strand.deliver()
        if left.too_large:
            refusal = LimitError(
                f"{self.thread.info} failed, and its variables are too large to bring to its "
                "failure handler: keep the data in a store, and its key in the variable",
                limit="payload_bytes",
            )
            refusal.__cause__ = unpack(error.__cause__)
            return refusal
        for name in sorted(left.variables):
            payload = Payload.FromString(left.variables[name])
            self.thread.declare(name, Cell(self.thread, None, payload))
        return error.__cause__

    def send_pause(self) -> None:
        if self._started and self.thread.paused != self._pause.paused:
            self._pause = Pause(sequence=self._pause.sequence + 1, paused=not self._pause.paused)
            self._run.spawn_system_task(
                signal_quietly(self.workflow_id, PAUSE_SIGNAL, wire.encode(self._pause))
            )


async def signal_quietly(workflow_id: str, signal: str, *args: RawValue) -> None:
    """Signal a workflow that may well have closed."""
    with suppress(FailureError):
        await workflow.get_external_workflow_handle(workflow_id).signal(signal, args=args)


def _clip(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")


class PauseListener:
    """The child's end of a pause."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._sequence = 0

    def __call__(self, pause: Pause) -> None:
        tree = self._run.part(Tree)
        if pause.sequence > self._sequence:
            self._sequence = pause.sequence
            self._run.pauses += pause.paused - tree.paused_from_above
            tree.paused_from_above = pause.paused
            tree.pauses_changed()


def failure_for_parent(tree: Tree, error: BaseException) -> BaseException:
    """What the child workflow fails with."""
    assert tree.start is not None
    if isinstance(error, asyncio.CancelledError):
        return error
    error = pack(portable(error))
    if not tree.start.wants_estate:
        return error
    estate = Estate(
        spawned=tree.top.spawned,
        variables={name: c.payload.SerializeToString() for name, c in tree.top.variables.items()},
    )
    if estate.ByteSize() > tree.run.part(Budget).max_payload // 2:
        estate = Estate(spawned=estate.spawned, too_large=True)
    estate.cancelled = tree.top.cancel_requested and not tree.top.scope.strand.owed
    # It keeps all that a retry policy looks at.
    wrapper = ApplicationError(
        getattr(error, "message", ""),
        {FIELDS_KEY: {"estate": MessageToDict(estate)}},
        type=getattr(error, "type", None) if isinstance(error, ApplicationError) else None,
        non_retryable=getattr(error, "non_retryable", False),
        next_retry_delay=getattr(error, "next_retry_delay", None),
    )
    wrapper.__cause__ = error
    return wrapper
