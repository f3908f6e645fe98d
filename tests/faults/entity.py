"""A workflow that counts the messages it is sent, and continues as new in every way meanwhile."""

import asyncio
from contextlib import AsyncExitStack
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import product

from temporalio import workflow

from temporal_threads import Mutex, continue_as_new, go, select, signal_channel, spawn
from tests.faults.workload import GRACE, LONG_LEASE, NAMESPACE

CHANNEL = "post"
MESSAGES_PER_RUN = 5
_LINGER_SECONDS = 0.5

AT_ONCE, DEFERRED = "workflow.continue_as_new", "continue_as_new(lambda)"
WITH_THREAD, IN_BLOCK, WITH_BOTH, ALONE = "with a thread", "in a lock block", "with both", "alone"
ENDINGS = list(product([WITH_THREAD, IN_BLOCK, WITH_BOTH, ALONE], [AT_ONCE, DEFERRED]))


@dataclass
class EntityState:
    """What one run hands to the next."""

    counted: list[str] = field(default_factory=list)
    endings: dict[str, int] = field(default_factory=dict)
    """How many runs have ended in each way."""
    repeated_updates: int = 0
    """How many updates the server delivered again after an earlier run had completed them."""
    closing: bool = False


@workflow.defn
class Entity:
    """Notes each message that reaches a handler or its signal channel, until it is closed."""

    @workflow.init
    def __init__(self, state: EntityState) -> None:
        self._state = state
        self._inherited = set(state.counted)
        self._enough = len(state.counted) + MESSAGES_PER_RUN

    @workflow.run
    async def run(self, state: EntityState) -> EntityState:
        inbox = signal_channel(CHANNEL, str)
        due = asyncio.create_task(
            workflow.wait_condition(lambda: state.closing or len(state.counted) >= self._enough)
        )
        while (picked := await select(due, inbox)).index == 1:
            state.counted.append(picked.value)
        if not state.closing:
            await self._continue(inbox)
        await workflow.wait_condition(workflow.all_handlers_finished)
        while len(inbox):
            state.counted.append(inbox.receive_nowait())
        return state

    async def _continue(self, inbox):
        state = self._state
        # The first run has a thread and takes its arguments at once, which is the hardest case.
        setting, form = workflow.random().choice(ENDINGS) if state.endings else ENDINGS[0]
        ending = f"{form} {setting}"
        state.endings[ending] = state.endings.get(ending, 0) + 1
        async with AsyncExitStack() as stack:
            if setting in (IN_BLOCK, WITH_BOTH):
                name = workflow.info().workflow_id
                await stack.enter_async_context(
                    Mutex(NAMESPACE).lock(name, LONG_LEASE, grace=GRACE)
                )
            if setting in (WITH_THREAD, WITH_BOTH):
                spawn(_linger)
            if form == DEFERRED:
                if setting != ALONE:
                    # Only this form lets a thread change the state during the wait.
                    go(self._read, inbox)
                await continue_as_new(lambda: [state])
            await workflow.wait_condition(workflow.all_handlers_finished)
            # temporalio converts the arguments late, so later changes would reach the state itself.
            workflow.continue_as_new(args=[deepcopy(state)])

    async def _read(self, inbox):
        async for message in inbox:
            self._state.counted.append(message)

    @workflow.signal
    def tell(self, message: str) -> None:
        self._state.counted.append(message)

    @workflow.update
    async def ask(self, message: str, delay: float) -> list[str]:
        """Gives all that has been counted so far."""
        if delay:
            await workflow.sleep(delay)
        # The server recognises an update's ID only within one run. Its own retry can bring an
        # update to the next run, although the last workflow task of this one completed it.
        if message in self._inherited:
            self._state.repeated_updates += 1
        else:
            self._state.counted.append(message)
        return list(self._state.counted)

    @workflow.signal
    def close(self) -> None:
        self._state.closing = True


async def _linger():
    await workflow.sleep(_LINGER_SECONDS)
