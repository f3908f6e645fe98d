"""A select with cases in another workflow, of which still only one may go ahead.

The parent is left to decide among its cases, while those in this run are only watched. When one of
these is ready, the ask is withdrawn. The parent's answer then says who has won.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from temporalio import workflow

from temporal_threads.channels.cases import (
    Selected,
    is_ready,
    poll,
    queue_in,
    selected,
    spot_for,
    wait_reason,
)
from temporal_threads.channels.channel import Sending
from temporal_threads.channels.queue import CLOSED, Watcher
from temporal_threads.channels.remote.client import ChannelClient, PendingAsk, caller_is_stopping
from temporal_threads.channels.remote.queue import RemoteQueue
from temporal_threads.channels.remote.watch import Watches, partners_of
from temporal_threads.errors import ChannelClosedError, LimitError
from temporal_threads.proto.channels_pb2 import Ask, Outcome
from temporal_threads.runtime.driver import TaskDriver, checkpoint, waiting_for
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.timers import call_at
from temporal_threads.runtime.waiting import (
    park,
    resolve,
    wait_ignoring_cancel,
    wait_until_resumed,
)
from temporal_threads.runtime.workload import CHANNEL_ASK_COST, Workload
from temporal_threads.threads.failures import error_named
from temporal_threads.threads.tree import ThreadNode, owning_scope, refuse_wait_for_ancestor

Picked = Selected[int, Any] | None


def is_remote(case: object) -> bool:
    return isinstance(queue_in(case), RemoteQueue)


async def select_remotely(run: Run, cases: Sequence[Any], deadline: float | None) -> Picked:
    """Carry out one of ``cases``, or give None at ``deadline``. The parent is asked even then."""
    # Only threads are held during a rest, and this may be one of many tasks of a gather().
    await run.part(Workload).wait_for_rest_to_end()
    run.part(Workload).add(CHANNEL_ASK_COST)
    owning_scope("use a channel of another workflow")
    refuse_wait_for_ancestor([case for case in cases if isinstance(case, ThreadNode)])
    live = [case for case in cases if case is not None]
    expiry, timer = None if deadline is None else run.loop.create_future(), None
    select = _RemoteSelect(run, [*cases, expiry])
    if expiry is not None and deadline is not None:
        if deadline <= workflow.time():
            resolve(expiry)
        else:
            timer = call_at(run, deadline, partial(resolve, expiry))
    try:
        with waiting_for(run, partial(wait_reason, live)):
            picked = await select.pick()
    finally:
        if timer is not None and run.alive():
            timer.cancel()
    return picked if picked.index < len(cases) else None


class _RemoteSelect:
    """One call's cases, sorted by where they are."""

    def __init__(self, run: Run, cases: Sequence[Any]) -> None:
        self._run = run
        self._client = run.part(ChannelClient)
        self._cases = cases
        self._local = [None if is_remote(case) else case for case in cases]
        self._remote = {i: _as_message(case) for i, case in enumerate(cases) if is_remote(case)}

    async def pick(self) -> Selected[int, Any]:
        while True:
            await wait_until_resumed(self._run)
            checkpoint(self._run)
            ready = next((i for i, case in enumerate(self._local) if is_ready(case)), None)
            if ready is not None:
                picked = await self._try_remote_cases_before(ready) or poll(self._local)
            elif partners := partners_of(self._local):
                picked = await self._meet(partners)
            else:
                picked = await self._wait_for_any()
            if picked:
                return picked

    async def _try_remote_cases_before(self, index: int) -> Picked:
        """The first listed case wins, wherever it is."""
        cases = {each: case for each, case in self._remote.items() if each < index}
        if not cases:
            return None
        ask = self._client.ask(list(cases.values()))
        self._client.withdraw(ask)
        return await self._answer(ask, cases)

    async def _wait_for_any(self) -> Picked:
        ask = self._client.ask(list(self._remote.values()))
        # A paused sender's value is taken like any other.
        only_sends = not ask.receives and not any(map(queue_in, self._local))
        with self._run.part(Watches).watching(
            self._local, partial(self._client.withdraw, ask), ends_at_pause=not only_sends
        ) as watch:
            picked = await self._answer(ask, self._remote)
            # A partner waits only until the watch has ended, so this must come before that.
            return picked or (None if watch.was_paused else poll(self._local))

    async def _meet(self, partners: Sequence[Watcher]) -> Picked:
        """Two watches would never see each other, so wait here until the other has looked."""
        for partner in partners:
            partner.look_soon()
        with ExitStack() as stack:
            spots = [spot_for(i, c, stack) for i, c in enumerate(self._local) if c is not None]
            woken = await park(self._run, [*spots, *((each.ended, None) for each in partners)])
        return selected(self._cases, *woken) if isinstance(woken, tuple) else None

    async def _answer(self, ask: PendingAsk, cases: Mapping[int, Ask.Case]) -> Picked:
        """Wait for the outcome even if a cancel comes, as a value may be on its way."""
        driver = TaskDriver.current(self._run)
        mark = driver.mark()
        withdraw = partial(self._client.withdraw, ask)
        cancelled = await wait_ignoring_cancel(self._run, ask.outcome, withdraw)
        outcome = ask.outcome.result()
        # A thread that is stopping would drop the value. After a block's timeout the thread goes
        # on, and could get a later value before one that had gone back.
        if cancelled and outcome.kind == Outcome.RECEIVED and caller_is_stopping(self._run):
            self._client.give_back(outcome.received)
            raise asyncio.CancelledError
        if outcome.kind == Outcome.WITHDRAWN:
            if cancelled or ask.abandoned:
                raise asyncio.CancelledError
            self._client.raise_any_refusal()
            return None
        if cancelled:
            driver.postpone_cancel(mark)
        if outcome.kind == Outcome.RAISED:
            raise _error_of(outcome)
        index = list(cases)[outcome.index]
        queue = cast(RemoteQueue, queue_in(self._cases[index]))
        if outcome.kind == Outcome.RECEIVED:
            return Selected(index, queue.load(outcome.received))
        if outcome.kind == Outcome.SENT:
            self._client.credit[queue.number].note_send()
        return selected(self._cases, index, CLOSED if outcome.kind == Outcome.CLOSED else None)


def _as_message(case: object) -> Ask.Case:
    queue = cast(RemoteQueue, queue_in(case))
    value = queue.dump(case.value) if isinstance(case, Sending) else None
    return Ask.Case(channel=queue.number, value=value)


def _error_of(outcome: Outcome) -> Exception:
    if outcome.error_limit:
        return LimitError(outcome.error_text, limit=outcome.error_limit)
    if outcome.error_type == ChannelClosedError.__name__:
        return ChannelClosedError(outcome.error_text)
    return error_named(outcome.error_type, outcome.error_text)
