"""Finding the fan-outs below a workflow, and the leader of each. This module runs in a client.

A fan-out is known by the ID of its *first workflow*, which its caller started and which is open
until the fan-out ends. Once that workflow has handed over, only the *leader* has current figures
and takes commands. Every later leader is a descendant of the first workflow.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter

from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus

from temporal_threads.client.lookup import describe, is_running
from temporal_threads.fanout.names import WORKFLOW_TYPE
from temporal_threads.proto.fanout_pb2 import ProgressReply

_CONCURRENT_CALLS = 8
_STRANDED_QUERY_SECONDS = 2.0
# These are the pauses before each new look for a leader that has yet to start.
_HAND_OVER_PAUSES = (0.05, 0.1, 0.2, 0.4)

AskProgress = Callable[[WorkflowExecutionDescription], Awaitable[ProgressReply | None]]
"""Sends the progress query to a run. It gives None for a run that is to be left out."""


@dataclass(frozen=True)
class FoundFanOut:
    """A running fan-out, with the answer of the latest of its workflows.

    That workflow is the leader, unless ``reply.handed_over`` says that the next has yet to start.
    """

    first: WorkflowExecutionDescription
    latest: WorkflowExecutionDescription
    reply: ProgressReply


class FanOutFinder:
    """Walks down from a workflow through its open descendants, and asks each fan-out on the way.

    Looking for fan-outs inside ``@thread`` items costs a call for each item that is running.
    ``max_items`` limits that to the oldest items of each fan-out.
    """

    def __init__(self, client: Client, ask: AskProgress, *, max_items: int | None = None) -> None:
        self._client = client
        self._ask = ask
        self._max_items = max_items
        self._slots = asyncio.Semaphore(_CONCURRENT_CALLS)

    async def search(self, workflow_id: str) -> list[FoundFanOut]:
        """Give each fan-out that is running in that workflow or in its descendants."""
        run = await self._latest_run(workflow_id)
        if run is None or not is_running(run):
            return []
        if run.workflow_type != WORKFLOW_TYPE:
            children = run.raw_description.pending_children
            return await self._search_all(child.workflow_id for child in children)
        found = await self._follow(run)
        if found is None:
            return []
        items = await self._running_items(found.first) if found.reply.has_threads else []
        return [found, *await self._search_all(items)]

    async def find(self, workflow_id: str) -> FoundFanOut | None:
        """Give the fan-out to which that workflow belongs, or None if the fan-out has ended."""
        run = await self._latest_run(workflow_id)
        return await self._follow(run) if run and is_running(run) else None

    async def _search_all(self, workflow_ids: Iterable[str]) -> list[FoundFanOut]:
        searches = [asyncio.ensure_future(self.search(each)) for each in sorted(workflow_ids)]
        try:
            return [each for found in await asyncio.gather(*searches) for each in found]
        finally:
            # Once one search has failed, the others would only go on calling the server.
            for search in searches:
                search.cancel()

    async def _follow(self, first: WorkflowExecutionDescription) -> FoundFanOut | None:
        """Follow the hand-overs to the leader, and start again if they lead to none."""
        pauses = iter(_HAND_OVER_PAUSES)
        while answer := await self._answer_of(first):
            first, reply = answer
            if reply.first_id not in ("", first.id):
                return await self.find(reply.first_id)
            if not is_running(first):
                break
            found = await self._follow_once(first, reply)
            if not found.reply.handed_over or (pause := next(pauses, None)) is None:
                return found
            await asyncio.sleep(pause)
        return None

    async def _follow_once(
        self, first: WorkflowExecutionDescription, reply: ProgressReply
    ) -> FoundFanOut:
        latest, asked = first, {"", first.id}
        thread_is_paused = reply.thread_is_paused
        while reply.handed_over and reply.leader_id not in asked:
            asked.add(reply.leader_id)
            run = await self._latest_run(reply.leader_id)
            if run is None or (answer := await self._answer_of(run)) is None:
                break
            latest, reply = answer
        # A pause of the fan-out's thread reaches the first workflow before it reaches the leader.
        reply.thread_is_paused |= thread_is_paused
        return FoundFanOut(first, latest, reply)

    async def _answer_of(
        self, run: WorkflowExecutionDescription
    ) -> tuple[WorkflowExecutionDescription, ProgressReply] | None:
        """Ask a workflow for its progress, and give the run that has answered with the answer."""
        while True:
            async with self._slots:
                asking = asyncio.ensure_future(self._ask(run))
                try:
                    if await self._is_answered(run, asking):
                        reply = asking.result()
                        return None if reply is None else (run, reply)
                finally:
                    asking.cancel()
            later = await self._latest_run(run.id)
            if later is None or not is_running(later):
                return None
            run = later

    async def _is_answered(
        self, run: WorkflowExecutionDescription, asking: asyncio.Future[ProgressReply | None]
    ) -> bool:
        """Wait for a query. Give up if its run closes first, as the server may then strand it."""
        while True:
            await asyncio.wait([asking], timeout=_STRANDED_QUERY_SECONDS)
            if asking.done() and asking.exception() is None:
                return True
            if is_running(run) and not is_running(await describe(self._client, run.id, run.run_id)):
                return False
            if asking.done():
                return True

    async def _running_items(self, first: WorkflowExecutionDescription) -> list[str]:
        """Give the workflow IDs of the ``@thread`` items in all the workflows of a fan-out."""
        items: list[str] = []
        workflows = [first.id]
        while workflows and (self._max_items is None or len(items) < self._max_items):
            run = await self._latest_run(workflows.pop(0))
            children = run.raw_description.pending_children if run else ()
            for child in sorted(children, key=attrgetter("initiated_id")):
                is_leader = child.workflow_type_name == WORKFLOW_TYPE
                (workflows if is_leader else items).append(child.workflow_id)
        return items[: self._max_items]

    async def _latest_run(self, workflow_id: str) -> WorkflowExecutionDescription | None:
        async with self._slots:
            run = await describe(self._client, workflow_id)
            # The server finds the latest run and then reads it, and it may continue in between.
            if run and run.status is WorkflowExecutionStatus.CONTINUED_AS_NEW:
                run = await describe(self._client, workflow_id)
            return run
