"""A process's part in finding deadlocks. This module runs on the user's event loop.

A process takes no query, so it says what each request blocks in the heartbeats of that request's
proxy. Nothing tells it when one of its tasks begins to await another, so it looks at them every
second, or less often if that is slow. That calls the server only if the answer has changed.
"""

from __future__ import annotations

import asyncio
import os
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar
from weakref import WeakKeyDictionary

from temporalio import activity

from temporal_threads.compat.awaits import AwaitGraph, Future, Task, main_task
from temporal_threads.locks.background import in_background
from temporal_threads.locks.blocking import (
    AT_ONCE_SECONDS,
    HeldLease,
    leases_blocked_by,
    may_wait_for_itself,
)
from temporal_threads.locks.in_activity.running import activity_task, leases_over_activity
from temporal_threads.locks.in_process.callers import leases_of_lock_runs
from temporal_threads.locks.in_process.proxy import ProxyClient
from temporal_threads.locks.protocol.waits import UNDER_LOCK_RUN, Suspect, family_of
from temporal_threads.locks.server.deadlocks import DeadlockSearcher
from temporal_threads.proto.waits_pb2 import Waits
from temporal_threads.runtime.tuning import Tuning

_LOOK_SECONDS = 1.0
_LONGEST_LOOK_SECONDS = 30.0
# A look holds up the user's loop, and may take this share of its time.
_SHARE_FOR_LOOKS = 0.005
_SHARE_FOR_NEW_REQUESTS = 0.05
# The server lists a new proxy only after a while, so two processes that search at the same moment
# may miss each other. Each therefore searches once more.
_DELAYS_UNTIL_LAST_SEARCH = 6
_SCRIPT_ID = uuid.uuid4().hex

HeldLeases = Callable[[], tuple[list[HeldLease], Collection[Task]]]
"""Gives the running loop's leases, and the library's own tasks that refer to them."""


def family_of_caller() -> str:
    """Give the family for a proxy of the calling code."""
    if activity.in_activity():
        return family_of(activity.info().workflow_run_id or activity.info().activity_id)
    return UNDER_LOCK_RUN if leases_of_lock_runs() else family_of(f"{_SCRIPT_ID} {os.getpid()}")


@dataclass
class _EndlessWait:
    """A request without a ``wait_timeout``."""

    lock_id: str
    proxy: ProxyClient
    """For a group, this is the proxy of its first part."""
    searcher: DeadlockSearcher
    caller: Waits
    """Says who the caller is, and has no waits."""
    top: Task | None
    """The task at whose end the activity or the script ends."""
    is_under_workflow: bool
    since: float
    suspect: Suspect | None = None
    telling: asyncio.Future[bool] | None = None
    """The heartbeat that tells of the latest change. It gives whether the server took it."""


class LoopWaits:
    """The endless requests of one event loop, for as long as it has any."""

    _of_loop: ClassVar[WeakKeyDictionary[asyncio.AbstractEventLoop, LoopWaits]] = (
        WeakKeyDictionary()
    )

    def __init__(self, held: HeldLeases) -> None:
        self._held = held
        self._waits: dict[Future, _EndlessWait] = {}
        self._searchers: dict[object, DeadlockSearcher] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._cost = 0.0
        """The seconds of CPU time that the latest look took."""

    @classmethod
    @contextmanager
    def waiting(
        cls, lock_id: str, proxy: ProxyClient, tuning: Tuning, held: HeldLeases
    ) -> Iterator[None]:
        """During this block, the current task waits for ``proxy`` with no time limit."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        self = cls._of_loop.setdefault(loop, cls(held))
        client = proxy.client()
        searcher = self._searchers.setdefault(
            (id(client.service_client), client.namespace), DeadlockSearcher(proxy.client, tuning)
        )
        caller, top = Waits(), None
        if activity.in_activity():
            info, top = activity.info(), activity_task()
            caller.parent_workflow_id = info.workflow_id or ""
            caller.parent_run_id = info.workflow_run_id or ""
            caller.activity_id, caller.attempt = info.activity_id, info.attempt
        # A sync activity runs a loop of its own, as a script does.
        if top.get_loop() is not loop if top else not activity.in_activity():
            top = main_task(loop) if top or leases_of_lock_runs() else None
        wait = self._waits[task] = _EndlessWait(
            lock_id, proxy, searcher, caller, top, bool(leases_over_activity()), time.monotonic()
        )
        # A caller that holds nothing cannot close a cycle alone.
        soonest = AT_ONCE_SECONDS if held()[0] else tuning.deadlock_search_seconds
        self._look_by(loop, max(soonest, self._cost / _SHARE_FOR_NEW_REQUESTS))
        try:
            yield
        finally:
            del self._waits[task]
            proxy.waits = None
            self._suspect(wait, None)
            if not self._waits:
                del cls._of_loop[loop]
                if self._timer is not None:
                    self._timer.cancel()

    def _look_by(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        if self._timer is None or self._timer.when() > loop.time() + seconds:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = loop.call_later(seconds, self._look, loop)

    def _look(self, loop: asyncio.AbstractEventLoop) -> None:
        self._timer, began = None, time.thread_time()
        try:
            self._tell_of_changes(loop)
        finally:
            self._cost = time.thread_time() - began
            pause = max(self._cost / _SHARE_FOR_LOOKS, _LOOK_SECONDS)
            self._look_by(loop, min(pause, _LONGEST_LOOK_SECONDS))

    def _tell_of_changes(self, loop: asyncio.AbstractEventLoop) -> None:
        graph, (held, own_tasks) = AwaitGraph(loop), self._held()
        blocked = leases_blocked_by(graph, held, self._waits.__contains__, own_tasks)
        in_waits = {lease.key: lease for leases in blocked.values() for lease in leases}
        tops = {wait.top for wait in self._waits.values()}
        blocking_end = {top: graph.needed_by(top) for top in tops if top is not None}
        for task, wait in self._waits.items():
            said, suspect = Waits(), None
            said.CopyFrom(wait.caller)
            waited, delay = (
                time.monotonic() - wait.since,
                wait.searcher.tuning.deadlock_search_seconds,
            )
            blocks_end = wait.top is not None and task in blocking_end[wait.top]
            leases = [lease.key for lease in blocked.get(task, ())]
            if leases or blocks_end or not graph.may_be_cancelled(task):
                if blocks_end and not said.activity_id:
                    leases += leases_of_lock_runs()
                entry = said.waits.add(lock_id=wait.lock_id, blocks_end=blocks_end)
                for lease in sorted(leases):
                    entry.leases.add(lock_id=lease.lock_id, token=lease.token)
                if leases or (blocks_end and wait.is_under_workflow):
                    stage = waited >= delay, waited >= delay * _DELAYS_UNTIL_LAST_SEARCH
                    evidence = frozenset([*leases, blocks_end, stage])
                    suspect = Suspect(wait.lock_id, wait.proxy.id, False, evidence)
            wait.proxy.waits = said
            if (
                waited >= delay
                or wait.suspect
                or may_wait_for_itself(wait.lock_id, in_waits.values())
            ):
                self._tell(wait, suspect)

    def _tell(self, wait: _EndlessWait, suspect: Suspect | None) -> None:
        """Send a change in a heartbeat of its own, and search once the server has it."""
        if suspect == wait.suspect or (wait.telling is not None and not wait.telling.done()):
            return

        def after_heartbeat(told: asyncio.Future[bool]) -> None:
            if not told.cancelled() and told.result() and wait.proxy.waits is not None:
                self._suspect(wait, suspect)

        wait.telling = in_background(wait.proxy.heartbeat())
        wait.telling.add_done_callback(after_heartbeat)

    def _suspect(self, wait: _EndlessWait, suspect: Suspect | None) -> None:
        before, wait.suspect = wait.suspect, suspect
        if before != suspect:
            wait.searcher.note(wait.proxy.id, {suspect: 0} if suspect else {})
