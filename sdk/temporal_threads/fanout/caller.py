"""The caller's end of a fan-out: it starts the workflow, feeds it, and collects what it sends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError, TerminatedError

from temporal_threads.errors import LimitError, ThreadFailedError, ThreadsError
from temporal_threads.fanout import values
from temporal_threads.fanout.report import LISTED_FAILURES, ItemFailure, Report
from temporal_threads.fanout.workflow.outbox import DELIVERY, SUPPLY
from temporal_threads.fanout.workflow.pump import fan_out
from temporal_threads.proto.fanout_pb2 import Delivery, Job, Piece, State, Supply
from temporal_threads.runtime import shares, signals, wire
from temporal_threads.runtime.budget import CHILD_EVENTS, Budget
from temporal_threads.runtime.driver import WaitReason, checkpoint, waiting_for
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.timers import Alarm
from temporal_threads.runtime.waiting import Notifier, WaitQueue, park
from temporal_threads.threads.block import scope
from temporal_threads.threads.child.placement import ChildWorkflow
from temporal_threads.threads.spawn import spawn
from temporal_threads.threads.thread import Thread
from temporal_threads.threads.tree import ThreadNode


class _Callers:
    """What the fan-outs of one run share."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.by_workflow_id: dict[str, Caller] = {}
        self.promised = 0
        self.room: Notifier = WaitQueue()
        """The maps that wait for another to end."""
        self._task = self._effort = 0
        self._waiting: Notifier = WaitQueue()
        self._alarm = Alarm(run, lambda: self._waiting.wake_all(None))
        DELIVERY.listen(self._route)

    def _route(self, delivery: Delivery) -> None:
        if caller := self.by_workflow_id.get(delivery.workflow_id):
            caller.receive(delivery)

    async def turn_to_convert(self) -> None:
        """Wait for a workflow task that has time left for one message's values."""
        while True:
            task = workflow.time_ns()
            if task != self._task:
                self._task, self._effort = task, 0
            if self._effort < values.EFFORT_PER_MESSAGE:
                return
            self._alarm.ring_by(workflow.time())
            await park(self._run, [(self._waiting, None)])

    def spend(self, effort: int) -> None:
        self._effort += effort

    def offer_room(self) -> None:
        if self._run.alive():
            self.room.wake_one(None)


class Caller:
    def __init__(self, run: Run, job: Job, items: Sequence[Any] | None, result_type: Any) -> None:
        self._run = run
        self._job = job
        self._items = items
        self._result_type = result_type
        self._budget = run.part(Budget)
        self._callers = run.part(_Callers)
        self._sizes = values.Sizes(self._budget.max_payload)
        self._converter = workflow.payload_converter()
        self._deliveries: list[Delivery] = []
        self._changed: Notifier = WaitQueue()
        self._failures: dict[int, bytes] = {}
        self._reservation = self._budget.reserve()
        self.results: dict[int, Any] = {}

    async def run(self) -> Report:
        with waiting_for(self._run, lambda: WaitReason("fan_out", "a fan-out")):
            return await self._run_to_end()

    async def _run_to_end(self) -> Report:
        checkpoint(self._run)
        if self._items is not None and not self._items:
            return Report(0, 0, ())
        state = State(job=self._job)
        if self._items is not None:
            supply, count = await self._supply(0)
            state.pieces.append(Piece(items=supply.items))
            state.loaded, state.exhausted = count, supply.last
        try:
            last = await self._see_through(state)
        finally:
            self._promise(0)
            self._callers.offer_room()
        await self._collect(last)
        if self._job.keep_results and len(self.results) != last.succeeded:
            raise ThreadsError(
                f"some results of {self._job.work.activity}() went to an earlier run of this "
                "workflow: reset it to a point before parallel_map()",
                non_retryable=True,
            )
        failures = (
            ItemFailure(index, values.deserialize_failure(self._converter, failure))
            for index, failure in self._failures.items()
        )
        return Report(last.succeeded, last.failed, tuple(failures))

    async def _see_through(self, state: State) -> Delivery:
        name, sent = self._job.work.activity, wire.encode(state)
        await self._make_room(sent.payload.ByteSize())
        placement = ChildWorkflow(static_summary=name, task_timeout=self._run.info.task_timeout)
        async with scope():
            child = spawn(fan_out, sent, name=name, placement=placement)
            self._callers.by_workflow_id[child.workflow_id] = self
            try:
                await self._serve(child)
                return wire.decode(await child, Delivery)
            except ThreadFailedError as wrapper:
                error = self._explain(wrapper)
            finally:
                del self._callers.by_workflow_id[child.workflow_id]
        raise error

    def receive(self, delivery: Delivery) -> None:
        self._deliveries.append(delivery)
        self._changed.wake_all(None)

    async def _serve(self, child: Thread[Any]) -> None:
        cast("ThreadNode[Any]", child).when_ended(lambda: self._changed.wake_all(None))
        while self._deliveries or not child.done():
            if not self._deliveries:
                await park(self._run, [(self._changed, None)])
                continue
            delivery, supply = self._deliveries.pop(0), Supply()
            if delivery.HasField("wants_from"):
                supply, _ = await self._supply(delivery.wants_from)
            supply.answers = delivery.number
            envelope = SUPPLY.of(supply)
            await self._make_room(envelope.size)
            try:
                await signals.send(child.workflow_id, envelope)
            except LimitError:
                raise
            except ApplicationError:
                # It has closed, and is about to tell us why.
                pass
            await self._collect(delivery)

    async def _supply(self, first: int) -> tuple[Supply, int]:
        """The items from ``first`` on that fit one message, and their number."""
        assert self._items is not None
        await self._callers.turn_to_convert()
        converter, most = self._converter, self._sizes.value
        items: list[bytes] = []
        size = effort = 0
        for item in self._items[first : first + values.EFFORT_PER_MESSAGE // values.MIN_EFFORT]:
            value = values.serialize(converter, item)
            if len(value) > most:
                raise values.too_large(f"item {first + len(items)}", len(value), most)
            size += len(value) + values.VALUE_OVERHEAD
            if items and size > most:
                break
            items.append(value)
            effort += values.effort(value)
            if effort >= values.EFFORT_PER_MESSAGE:
                break
        self._callers.spend(effort)
        last = first + len(items) == len(self._items)
        return Supply(items=values.pack(items), last=last), len(items)

    async def _collect(self, delivery: Delivery) -> None:
        failures = self._failures | values.unpack_indexed(delivery.failures)
        self._failures = dict(sorted(failures.items())[:LISTED_FAILURES])
        if results := values.unpack_indexed(delivery.results):
            await self._callers.turn_to_convert()
            self._callers.spend(sum(map(values.effort, results.values())))
            read = values.deserialize(self._converter, results.values(), self._result_type)
            self.results.update(zip(results, read, strict=True))

    async def _make_room(self, sending: int) -> None:
        """There has to be room for what is sent now, and for the largest answer."""
        self._promise(0)
        answer = self._budget.max_payload if self._job.keep_results else 0
        # Whoever holds a promise is not waiting here, and offers room when it ends.
        while answer and self._callers.promised and not self._fits_beside_others(sending + answer):
            await park(self._run, [(self._callers.room, None)])
        try:
            self._budget.admit("a fan-out", events=CHILD_EVENTS, size=sending + answer)
        except LimitError as full:
            what, fix = "items", "read them with paged()"
            if self._job.keep_results:
                what, fix = "items and results", "store each result and use for_each() over paged()"
            elif self._items is None:
                raise
            raise LimitError(
                f"the {what} of {self._job.work.activity}() pass through the history of workflow "
                f"{self._run.info.workflow_id!r}, which has no room for more: {fix}",
                limit=full.limit,
            ) from None
        self._promise(answer)
        self._callers.offer_room()

    def _fits_beside_others(self, size: int) -> bool:
        return self._budget.has_room(shares.CONCURRENT_MAPS, events=CHILD_EVENTS, size=size)

    def _promise(self, size: int) -> None:
        self._callers.promised += size - self._reservation.size
        self._reservation.resize(size=size)

    def _explain(self, wrapper: ThreadFailedError) -> BaseException:
        """What to raise: that a fan-out is a thread is no business of its caller's."""
        error = wrapper.failures[0]
        if isinstance(error, TerminatedError) and self._job.keep_results:
            explained = ThreadsError(
                f"the workflow that ran {self._job.work.activity}() was terminated. If no operator "
                "did that, its results came too large at once for a history: lower concurrency, "
                "or store each result and use for_each()"
            )
            explained.__cause__ = error
            return explained
        return error if isinstance(error, ThreadsError | ActivityError) else wrapper
