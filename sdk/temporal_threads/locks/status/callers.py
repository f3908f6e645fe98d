"""Asking a workflow or a process what it is waiting for."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from temporalio.client import Client, WorkflowExecutionDescription, WorkflowQueryFailedError
from temporalio.service import RPCError

from temporal_threads.client.lookup import describe, is_running, open_runs, quoted
from temporal_threads.client.querying import query_raw
from temporal_threads.client.server_kind import is_time_skipping_server
from temporal_threads.locks.protocol.waits import WAITS_QUERY, family_of, family_of_proxy
from temporal_threads.locks.status.query import query_state
from temporal_threads.proto.locks_pb2 import State
from temporal_threads.proto.waits_pb2 import Waits
from temporal_threads.runtime import wire

T = TypeVar("T")

CONCURRENT_READS = 16


@dataclass(frozen=True)
class Caller:
    """An open workflow run, or the proxy of a process, with what it has said."""

    workflow_id: str
    run_id: str
    said: Waits


class CallerReader:
    """Reads each lock and each caller at most once. Make a new reader to look afresh.

    Whatever has closed, is too old to tell or does not answer reads as None.
    """

    def __init__(
        self, client: Client, answer_seconds: float, proxies: Collection[str] = ()
    ) -> None:
        """``proxies`` are known to be open, although the server may not list them yet."""
        self._proxies = proxies
        self.is_complete = True
        """False if something did not answer, and may if it is asked again."""
        self._client = client
        self._answer_seconds = answer_seconds
        self._slots = asyncio.Semaphore(CONCURRENT_READS)
        self._reads: dict[object, asyncio.Task[Any]] = {}

    def close(self) -> None:
        for read in self._reads.values():
            read.cancel()

    async def lock(self, lock_id: str) -> State | None:
        return await self._once(lambda: query_state(self._client, lock_id), "lock", lock_id)

    async def caller(self, workflow_id: str, run_id: str = "") -> Caller | None:
        # A closed run would answer a query too, with what it was waiting for at its end.
        if (run := await self._open_run(workflow_id, run_id)) is None:
            return None
        if family_of_proxy(workflow_id):
            said = _said_in_heartbeat(run)
        else:
            said = await self._once(lambda: self._query(run), "waits", run.run_id)
        return None if said is None else Caller(workflow_id, run.run_id, said)

    async def has_yet_to_tell(self, workflow_id: str, run_id: str) -> bool:
        """Say whether this is the proxy of a process whose first heartbeat is still to come."""
        run = await self._open_run(workflow_id, run_id) if family_of_proxy(workflow_id) else None
        pending = run.raw_description.pending_activities if run else ()
        return any(not each.heartbeat_details.payloads for each in pending)

    async def family(self, family: str) -> list[Caller]:
        """Give the waiting proxies of a family."""
        runs = await self._once(lambda: self._list(family), "family", family) or []
        ids = {*runs, *(each for each in self._proxies if each.startswith(family))}
        return list(filter(None, await asyncio.gather(*map(self.caller, ids))))

    async def activity(self, workflow: Caller, activity_id: str) -> list[Caller]:
        """Give the waiting proxies of an activity's present attempt."""
        run = await self._open_run(workflow.workflow_id, workflow.run_id)
        pending = run.raw_description.pending_activities if run else ()
        # The server does not know of a local activity.
        attempts = [each.attempt for each in pending if each.activity_id == activity_id]
        return [
            proxy
            for proxy in await self.family(family_of(workflow.run_id))
            if proxy.said.activity_id == activity_id and attempts in ([], [proxy.said.attempt])
        ]

    async def _open_run(self, workflow_id: str, run_id: str) -> WorkflowExecutionDescription | None:
        run = await self._once(
            lambda: describe(self._client, workflow_id, run_id), workflow_id, run_id
        )
        return run if is_running(run) else None

    async def _query(self, run: WorkflowExecutionDescription) -> Waits:
        handle = self._client.get_workflow_handle(run.id, run_id=run.run_id)
        return wire.decode(await query_raw(self._client, handle, WAITS_QUERY), Waits)

    async def _list(self, family: str) -> list[str]:
        if await is_time_skipping_server(self._client):
            return [each for each, _ in await open_runs(self._client) if each.startswith(family)]
        query = f"WorkflowId STARTS_WITH {quoted(family)} AND ExecutionStatus = 'Running'"
        return [run.id async for run in self._client.list_workflows(query)]

    def _once(self, read: Callable[[], Coroutine[Any, Any, T]], *key: str) -> Awaitable[T | None]:
        if key not in self._reads:
            self._reads[key] = asyncio.create_task(self._unless_unanswered(read))
        return self._reads[key]

    async def _unless_unanswered(self, read: Callable[[], Coroutine[Any, Any, T]]) -> T | None:
        try:
            async with self._slots, asyncio.timeout(self._answer_seconds):
                return await read()
        except (RPCError, TimeoutError):
            self.is_complete = False
        except (WorkflowQueryFailedError, ValueError):
            # Its worker is of another SDK or an earlier release, or lacks the plugin.
            pass
        return None


def _said_in_heartbeat(proxy: WorkflowExecutionDescription) -> Waits | None:
    for heartbeats in proxy.raw_description.pending_activities:
        for detail in heartbeats.heartbeat_details.payloads[1:2]:
            try:
                return wire.decode(detail, Waits)
            except ValueError:
                break
    return None
