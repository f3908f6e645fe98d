"""Carrying out what a child workflow asks of the channels that this run has passed to it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from temporalio.api.common.v1 import Payload

from temporal_threads.channels.channel import Channel, queue_of
from temporal_threads.channels.queue import ChannelQueue
from temporal_threads.channels.replies import Replies
from temporal_threads.channels.select import select
from temporal_threads.errors import LimitError, ThreadsError
from temporal_threads.proto.channels_pb2 import Ask, Credit, Outcome, Step, Steps, Values
from temporal_threads.proto.threads_pb2 import AncestorRequest
from temporal_threads.runtime.place import set_place
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import resolve
from temporal_threads.runtime.workload import THREAD_COST, Workload
from temporal_threads.threads.child.parent_side import ChildLink, ChildLinks
from temporal_threads.threads.tree import AnyThread
from temporal_threads.threads.value_type import ValueType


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


class _ChildService:
    """Stands in for one child workflow, as a thread of this run would use the channels."""

    def __init__(self, run: Run, link: ChildLink, request: AncestorRequest) -> None:
        self._run = run
        self._link = link
        self._replies = Replies(run, request, self._grant, self._give_back, self._withdraw_all)
        self._run_id = ""
        self._withdrawals: dict[int, asyncio.Future[None]] = {}
        """Each waiting ask's select has one of these as its last case."""
        self._credit: dict[int, int] = {}

    def receive(self, steps: Steps) -> None:
        if steps.run_id != self._run_id:
            self._run_id = steps.run_id
            self._replies.start_anew()
            self._in_turn(self._let_go)
        self._replies.note_steps(steps)
        for step in steps.steps:
            self._in_turn(partial(self._carry_out, step))

    def end(self) -> None:
        self._replies.end()
        self._in_turn(self._let_go)

    def _in_turn(self, work: Callable[[], Awaitable[None]]) -> None:
        """Start ``work`` in a task. Such tasks take their first steps in the order of the calls."""

        async def start() -> None:
            workload = self._run.part(Workload)
            await workload.wait_for_rest_to_end()
            workload.add(THREAD_COST)
            await work()

        self._run.spawn_system_task(start())

    async def _carry_out(self, step: Step) -> None:
        match step.WhichOneof("kind"):
            case "ask":
                await self._answer(step.ask)
            case "withdraw":
                if step.withdraw in self._withdrawals:
                    resolve(self._withdrawals[step.withdraw])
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
        withdrawal = self._withdrawals[ask.id] = self._run.loop.create_future()
        # In the child's place, the select is passed over while that thread is paused.
        set_place(self._link.thread.scope)
        try:
            outcome = await self._select(ask, withdrawal)
        except (ThreadsError, TypeError) as error:
            outcome = Outcome(
                kind=Outcome.RAISED,
                error_type=type(error).__name__,
                error_text=str(error),
                error_limit=error.limit if isinstance(error, LimitError) else "",
            )
        finally:
            self._withdrawals.pop(ask.id, None)
        outcome.id = ask.id
        if outcome.kind == Outcome.SENT and ask.wants_credit:
            (case,) = ask.cases
            self._replies.want_credit(case.channel, ask.wants_credit, len(case.value))
        self._replies.add(outcome)

    async def _select(self, ask: Ask, withdrawal: asyncio.Future[None]) -> Outcome:
        picked = await select(*map(self._as_case, ask.cases), withdrawal)
        if picked.index == len(ask.cases):
            return Outcome(kind=Outcome.WITHDRAWN)
        case = ask.cases[picked.index]
        if picked.closed or case.HasField("value"):
            return Outcome(
                kind=Outcome.CLOSED if picked.closed else Outcome.SENT, index=picked.index
            )
        try:
            value = self._type(case.channel).dump(self._link.thread.tree, picked.value)
            self._replies.check_room_for(value)
        except BaseException:
            self._queue(case.channel).give_back(picked.value)
            raise
        received = Values(channel=case.channel, values=[value.SerializeToString()])
        return Outcome(kind=Outcome.RECEIVED, index=picked.index, received=received)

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

    def _give_back(self, values: Values) -> None:
        for each in values.values:
            self._queue(values.channel).give_back(self._load(values.channel, each))

    def _withdraw_all(self) -> None:
        for withdrawal in self._withdrawals.values():
            resolve(withdrawal)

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
