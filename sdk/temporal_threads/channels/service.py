"""Carrying out what a child workflow asks of the channels that this run has passed to it."""

from __future__ import annotations

import asyncio
from typing import Any, NamedTuple, cast

from temporalio.api.common.v1 import Payload

from temporal_threads.channels.channel import Channel, queue_of
from temporal_threads.channels.queue import ChannelQueue
from temporal_threads.channels.remote.client import ASKS_FOR_A_CLEAN_UP
from temporal_threads.channels.replies import Replies
from temporal_threads.channels.select import select
from temporal_threads.errors import LimitError, ThreadsError
from temporal_threads.proto.channels_pb2 import Ask, Credit, Outcome, Step, Steps, Taken
from temporal_threads.proto.threads_pb2 import AncestorRequest
from temporal_threads.runtime.place import set_place
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import resolve
from temporal_threads.runtime.workload import CHANNEL_ASK_COST, Workload
from temporal_threads.threads.child.parent_side import ChildLink, ChildLinks
from temporal_threads.threads.tree import AnyThread
from temporal_threads.threads.value_type import ValueType

_CANCEL_DELIVERY_SECONDS = 10.0


class ChannelService:
    """The parent's side of the channels in its child workflows' arguments."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._children: dict[ChildLink, _ChildService] = {}

    def serve(self, via: AnyThread, request: AncestorRequest, operand: Payload) -> bool:
        if request.operation != AncestorRequest.CHANNELS:
            return False
        link = self._run.part(ChildLinks).at(via.path)
        assert link is not None
        if link not in self._children:
            self._children[link] = _ChildService(self._run, link, request)
            link.when_child_ends(lambda: self._children.pop(link).end())
        self._children[link].receive(Steps.FromString(operand.data))
        return True


class _WaitingAsk(NamedTuple):
    withdrawal: asyncio.Future[None]
    """The last case of the ask's select."""
    task: asyncio.Task[Any]
    is_pausable: bool


class _ChildService:
    """Stands in for one child workflow, as a thread of this run would use the channels."""

    def __init__(self, run: Run, link: ChildLink, request: AncestorRequest) -> None:
        self._run = run
        self._link = link
        self._replies = Replies(run, request, self._grant, self._give_back, self._withdraw_all)
        self._run_id = ""
        self._waiting: dict[int, _WaitingAsk] = {}
        self._credit: dict[int, int] = {}

    def receive(self, steps: Steps) -> None:
        if steps.run_id != self._run_id:
            self._run_id = steps.run_id
            self._replies.start_anew()
            self._run.spawn_system_task(self._let_go())
        self._replies.note_steps(steps)
        # Tasks take their first steps in the order in which they were made.
        for step in steps.steps:
            self._run.spawn_system_task(self._carry_out(step))

    def end(self) -> None:
        self._replies.end()
        self._run.spawn_system_task(self._let_go())

    async def _carry_out(self, step: Step) -> None:
        kind, workload = step.WhichOneof("kind"), self._run.part(Workload)
        # The child has gone on after the other steps, so nothing that it did later may pass them.
        if kind in ("ask", "withdraw"):
            await workload.wait_for_rest_to_end()
        workload.add(CHANNEL_ASK_COST)
        match kind:
            case "ask":
                await self._answer(step.ask)
            case "withdraw":
                if step.withdraw in self._waiting:
                    self._withdraw(self._waiting[step.withdraw])
            case "fill":
                number = step.fill.channel
                values = [self._load(number, each) for each in step.fill.values]
                self._queue(number).fill(self._credit.pop(number, 0), values)
            case "give_back":
                self._give_back(step.give_back)
            case "close":
                self._queue(step.close).close()
            case _:
                raise NotImplementedError(
                    "a child workflow sent a channel request that this worker does not know: "
                    "upgrade temporal-threads here"
                )

    async def _answer(self, ask: Ask) -> None:
        if not self._replies.takes_asks:
            self._replies.add(Outcome(id=ask.id, kind=Outcome.WITHDRAWN))
            return
        try:
            outcome = await self._wait_for_outcome(ask)
        except asyncio.CancelledError:
            if not self._run.alive():
                raise
            outcome = Outcome(kind=Outcome.WITHDRAWN)
        except (ThreadsError, TypeError) as error:
            outcome = Outcome(
                kind=Outcome.RAISED,
                error_type=type(error).__name__,
                error_text=str(error),
                error_limit=error.limit if isinstance(error, LimitError) else "",
            )
        finally:
            self._waiting.pop(ask.id, None)
        outcome.id = ask.id
        if outcome.kind == Outcome.SENT and ask.wants_credit:
            (case,) = ask.cases
            self._replies.want_credit(case.channel, ask.wants_credit, len(case.value))
        self._replies.add(outcome)

    async def _wait_for_outcome(self, ask: Ask) -> Outcome:
        """Like a thread in this run, the child is handed nothing once it is paused or cancelled."""
        thread, task = self._link.thread, asyncio.current_task()
        withdrawal = self._run.loop.create_future()
        assert task is not None
        is_held = not ask.cleans_up and not all(case.HasField("value") for case in ask.cases)
        self._waiting[ask.id] = _WaitingAsk(withdrawal, task, is_held)
        ASKS_FOR_A_CLEAN_UP.set(ask.cleans_up)
        if is_held:
            set_place(thread.scope)
        if not (is_held and thread.stopping):
            outcome = await self._select(ask, withdrawal)
            if not (is_held and thread.stopping and outcome.kind == Outcome.RECEIVED):
                return outcome
            self._give_back(outcome.received)
        # The child withdraws the ask when its cancel comes, unless an earlier run has had that.
        set_place(None)
        if not withdrawal.done():
            await asyncio.wait([withdrawal], timeout=_CANCEL_DELIVERY_SECONDS)
        return Outcome(kind=Outcome.WITHDRAWN if withdrawal.done() else Outcome.CANCEL_IS_DUE)

    async def _select(self, ask: Ask, withdrawal: asyncio.Future[None]) -> Outcome:
        picked = await select(*map(self._as_case, ask.cases), withdrawal)
        if picked.index == len(ask.cases):
            return Outcome(kind=Outcome.WITHDRAWN)
        case = ask.cases[picked.index]
        if picked.closed or case.HasField("value"):
            kind = Outcome.CLOSED if picked.closed else Outcome.SENT
            return Outcome(kind=kind, index=picked.index)
        queue = self._queue(case.channel)
        serial = queue.serial_of_last_taken()
        try:
            value = self._type(case.channel).dump(self._link.thread.tree, picked.value)
            self._replies.check_room_for(value)
        except BaseException:
            queue.give_back(picked.value, serial)
            raise
        taken = Taken(channel=case.channel, value=value.SerializeToString(), serial=serial)
        return Outcome(kind=Outcome.RECEIVED, index=picked.index, received=taken)

    def _as_case(self, case: Ask.Case) -> Any:
        channel = self._channel(case.channel)
        if case.HasField("value"):
            return channel.sending(self._load(case.channel, case.value))
        return channel

    def _grant(self, number: int, wanted: int) -> Credit | None:
        if number in self._credit or not (count := self._queue(number).reserve(wanted)):
            return None
        self._credit[number] = count
        return Credit(channel=number, count=count)

    def _give_back(self, taken: Taken) -> None:
        self._queue(taken.channel).give_back(self._load(taken.channel, taken.value), taken.serial)

    def _withdraw(self, ask: _WaitingAsk) -> None:
        resolve(ask.withdrawal)
        if ask.is_pausable and self._link.thread.paused:
            # A paused select would not look at its cases.
            ask.task.cancel()

    def _withdraw_all(self) -> None:
        for ask in self._waiting.values():
            self._withdraw(ask)

    async def _let_go(self) -> None:
        """Undo what a run of the child has left waiting, now that it is over."""
        self._withdraw_all()
        while self._credit:
            number, count = self._credit.popitem()
            self._queue(number).fill(count, [])

    def _channel(self, number: int) -> Channel[Any]:
        return cast("Channel[Any]", self._link.shared[number].value)

    def _queue(self, number: int) -> ChannelQueue[Any]:
        return queue_of(self._channel(number))

    def _type(self, number: int) -> ValueType[Any]:
        return ValueType(str(self._channel(number)), self._link.shared[number].hint)

    def _load(self, number: int, data: bytes) -> Any:
        return self._type(number).load(self._link.thread.tree, Payload.FromString(data))
