"""Starting a fan-out's workflow, sending it items, and collecting its results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, cast

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ActivityError, ApplicationError, TerminatedError

from temporal_threads.errors import LimitError, ThreadFailedError, ThreadsError
from temporal_threads.fanout import values
from temporal_threads.fanout.caller.history_room import HistoryRoom
from temporal_threads.fanout.caller.job import PreparedJob
from temporal_threads.fanout.caller.pages import SequencePages
from temporal_threads.fanout.caller.throttle import ConversionThrottle
from temporal_threads.fanout.names import ACKNOWLEDGEMENT_SIGNAL, DELIVERY_SIGNAL
from temporal_threads.fanout.report import LISTED_FAILURES, ItemFailure, Report
from temporal_threads.fanout.sizes import PayloadSizes, conversion_cost
from temporal_threads.fanout.state import encode_state
from temporal_threads.fanout.totals import deserialize_totals
from temporal_threads.fanout.workflow.coordinator import fan_out
from temporal_threads.proto.fanout_pb2 import CarriedRange, FanOutState, ItemPage, ResultDelivery
from temporal_threads.runtime import signals, wire
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.driver import WaitForWork, WaitReason, checkpoint, waiting_for
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import Notifier, WaitQueue, park
from temporal_threads.threads.block import scope
from temporal_threads.threads.child.placement import ChildWorkflow
from temporal_threads.threads.spawn import spawn
from temporal_threads.threads.thread import Thread
from temporal_threads.threads.tree import ThreadNode


class _DeliveryRouter:
    """The run's one handler of the delivery signal, which passes each to the call that it is for.

    A delivery from a workflow that no call is waiting for is dropped.
    """

    def __init__(self, run: Run) -> None:
        self._receivers: dict[str, Callable[[ResultDelivery], None]] = {}
        DELIVERY_SIGNAL.listen(self._route)

    @contextmanager
    def routing(
        self, workflow_id: str, receive: Callable[[ResultDelivery], None]
    ) -> Iterator[None]:
        """Pass the deliveries from the workflow ``workflow_id`` to ``receive``, in this block."""
        self._receivers[workflow_id] = receive
        try:
            yield
        finally:
            del self._receivers[workflow_id]

    def _route(self, delivery: ResultDelivery) -> None:
        if receive := self._receivers.get(delivery.workflow_id):
            receive(delivery)


class ResultConsumer(Protocol):
    """What takes the results of a fan-out as they come."""

    async def put(self, results: dict[int, Any]) -> None:
        """Take some results, by the indexes of their items. The fan-out waits for this to end."""


class FanOutCall:
    """One call of a fan-out, in the workflow that made it.

    It runs the fan-out's workflow as a child thread, and acknowledges each delivery from it. If the
    items are a sequence, they go a page at a time: the first page in the workflow's argument, and
    the others in acknowledgements.
    """

    def __init__(
        self, run: Run, prepared: PreparedJob, consumer: ResultConsumer | None = None
    ) -> None:
        self._run = run
        self._consumer = consumer
        self._initial = prepared.initial
        self._job = prepared.job
        self._items = prepared.items
        self._result_type = prepared.result_type
        self._router = run.part(_DeliveryRouter)
        self._throttle = run.part(ConversionThrottle)
        self._room = HistoryRoom(run, prepared.job)
        self._pages = SequencePages(run, prepared.items or (), self._room)
        self._converter = workflow.payload_converter()
        self._deliveries: list[ResultDelivery] = []
        self._delivered_or_ended: Notifier = WaitQueue()
        self._failures: dict[int, bytes] = {}
        self._consumed = 0
        self._total = prepared.initial
        self.results: dict[int, Any] = {}
        """The results, by the indexes of their items, unless a consumer takes them."""

    async def run(self) -> Report:
        """Run the fan-out to its end. If it keeps results, they are then all in ``results``."""
        with (
            waiting_for(self._run, lambda: WaitReason("fan_out", "a fan-out")),
            WaitForWork(self._run),
        ):
            return await self._run_to_end()

    def total(self) -> Any:
        """Give the combined results of a fan-out that has run, or raise if there are none."""
        if not self._total:
            raise ThreadsError(
                f"map_reduce() has no result of {self._job.work.activity}() to give, as no item "
                "has succeeded: pass initial=, which is then the total",
                non_retryable=True,
            )
        return deserialize_totals(self._converter, [self._total], self._result_type)[0]

    async def _run_to_end(self) -> Report:
        checkpoint(self._run)
        if self._items is not None and not self._items:
            return Report(0, 0, ())
        state = await self._first_state()
        try:
            last = await self._run_workflow(state)
        finally:
            self._room.release()
        await self._collect(last)
        self._total = last.total
        if self._job.keep_results and len(self.results) + self._consumed != last.succeeded:
            call = "parallel_stream" if self._job.streams else "parallel_map"
            raise ThreadsError(
                f"some results of {self._job.work.activity}() went to an earlier run of this "
                f"workflow: reset it to a point before {call}()",
                non_retryable=True,
            )
        failures = (
            ItemFailure(index, values.deserialize_failure(self._converter, failure))
            for index, failure in self._failures.items()
        )
        return Report(last.succeeded, last.failed, tuple(failures))

    async def _first_state(self) -> FanOutState:
        state = FanOutState(job=self._job)
        if self._initial is not None:
            state.subtotals = values.pack([self._initial])
        if self._items is not None:
            page, count = await self._pages.first_page()
            room = PayloadSizes(self._run.part(Budget).max_payload).value - len(state.subtotals)
            # If the page does not fit beside the initial value, the workflow asks for it.
            if self._initial is None or len(page.items) <= room:
                state.pieces.append(CarriedRange(items=page.items))
                state.loaded, state.exhausted = count, page.last
        return state

    async def _run_workflow(self, state: FanOutState) -> ResultDelivery:
        """Start the fan-out's workflow, serve it until it ends, and give its last delivery."""
        name, argument = self._job.work.activity, encode_state(state)
        await self._room.make_room(argument.payload.ByteSize())
        placement = ChildWorkflow(static_summary=name, task_timeout=self._run.info.task_timeout)
        async with scope():
            child = spawn(fan_out, argument, name=name, placement=placement)
            with self._router.routing(child.workflow_id, self._receive):
                try:
                    await self._serve(child)
                    return wire.decode(await child, ResultDelivery)
                except ThreadFailedError as wrapper:
                    error = self._error_for_user(wrapper)
        raise error

    def _receive(self, delivery: ResultDelivery) -> None:
        self._deliveries.append(delivery)
        self._delivered_or_ended.wake_all(None)

    async def _serve(self, child: Thread[RawValue]) -> None:
        """Acknowledge and collect each delivery, until the fan-out's workflow has ended."""
        node = cast("ThreadNode[RawValue]", child)
        node.when_ended(lambda: self._delivered_or_ended.wake_all(None))
        while self._deliveries or not child.done():
            if not self._deliveries:
                await park(self._run, [(self._delivered_or_ended, None)])
                continue
            delivery = self._deliveries.pop(0)
            if self._consumer is None:
                await self._acknowledge(delivery)
                await self._collect(delivery)
            else:
                # The consumer may itself be waiting for room, for a fan-out of its own.
                self._room.expect_no_delivery()
                await self._collect(delivery)
                await self._acknowledge(delivery)

    async def _acknowledge(self, delivery: ResultDelivery) -> None:
        """Let the fan-out's workflow send another delivery, and give it the items it asked for."""
        page = ItemPage()
        if delivery.HasField("wants_from"):
            page, _ = await self._pages.page_from(delivery.wants_from)
        page.answers = delivery.number
        envelope = ACKNOWLEDGEMENT_SIGNAL.of(page)
        await self._room.make_room(envelope.size)
        try:
            await signals.send(delivery.reply_to or delivery.workflow_id, envelope)
        except LimitError:
            raise
        except ApplicationError:
            # The fan-out's workflow has closed. Awaiting the child thread will tell why.
            pass

    async def _collect(self, delivery: ResultDelivery) -> None:
        """Keep the results of ``delivery``, and those of its failures that the report lists."""
        failures = self._failures | values.unpack_indexed(delivery.failures)
        self._failures = dict(sorted(failures.items())[:LISTED_FAILURES])
        if results := values.unpack_indexed(delivery.results):
            await self._throttle.wait_for_turn()
            self._throttle.spend(sum(map(conversion_cost, results.values())))
            converted = values.deserialize(self._converter, results.values(), self._result_type)
            by_index = dict(zip(results, converted, strict=True))
            if self._consumer is None:
                self.results.update(by_index)
            else:
                self._consumed += len(by_index)
                await self._consumer.put(by_index)

    def _error_for_user(self, wrapper: ThreadFailedError) -> BaseException:
        """Give the error to raise when the fan-out's workflow has failed.

        The user did not start that thread, so the errors that a fan-out documents are unwrapped.
        """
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
