"""The faults. Each one ends by itself, and several may be under way at once."""

import asyncio
import signal
from collections import Counter
from contextlib import suppress
from itertools import cycle
from random import Random

from temporalio.api.enums.v1 import ResetReapplyExcludeType
from temporalio.service import RPCError

from temporal_threads.locks.protocol import CUSTODY_SIGNAL, Address, decode
from temporal_threads.locks.status.holders import query_occupancy
from temporal_threads.locks.status.query import query_state
from temporal_threads.proto.locks_pb2 import Custody
from temporal_threads.runtime.waker import WAKE_SIGNAL
from tests.faults.ways import CARRIED, HEARTBEATING, SCRIPT
from tests.faults.workload import (
    GRACE,
    HEARTBEAT_TIMEOUT,
    LOCK_IDS,
    MEMBERS,
    NAMESPACE,
    PERMITS,
    POOL,
    SEATS,
    SHORT_LEASE,
)
from tests.resets import completed_tasks, reset_to

# A fault that has found no victim by then is dropped, and not counted.
_AIM_SECONDS = 10
# Only after so long does a token show that its grant came after a change.
_TOKEN_LAG_SECONDS = 1.2
# A job's updates belong to its later rounds, which send them again.
_NO_UPDATES = [ResetReapplyExcludeType.RESET_REAPPLY_EXCLUDE_TYPE_UPDATE]


class Nemesis:
    """Each public method but ``inflict`` is a fault, which gives its victim's name."""

    def __init__(self, cluster, ways, log):
        self._cluster, self._log = cluster, log
        self._store, self._client = cluster.store, cluster.client
        self._server_down = asyncio.Lock()
        self._resizing, self._changing_members = asyncio.Lock(), asyncio.Lock()
        self._sizes = cycle([PERMITS - 1, PERMITS + 1, PERMITS - 1, None])
        self._ways = ways
        self._to_terminate, self._to_cancel = set(), set()
        self.done = Counter()
        self.victims = {}
        """What was done to each workflow that need not complete."""

    async def inflict(self, name, seed):
        try:
            victim = await getattr(self, name)(Random(seed))
        except (RPCError, TimeoutError) as error:
            self._log(f"{name} missed: {error!r}")
        else:
            self.done[name] += 1
            self._log(f"{name}: {victim}")

    async def kill_worker(self, random):
        return await self._kill(await self._host_of(_in_workflow, 1))

    async def kill_script(self, random):
        if random.random() < 0.5:
            return await self._kill(await self._host_of(_in_script, 1))
        return await self._kill(random.choice(self._cluster.scripts))

    async def pause_worker(self, random):
        """The holder in it is terminated now and then, so that the lock moves on meanwhile."""
        section = await self._detain(_in_workflow, 0.5)
        seconds = random.choice([0.5, GRACE, 2.5 * GRACE])
        pause = asyncio.create_task(self._pause(self._node(section), seconds))
        try:
            if random.random() < 0.3:
                await self._end(section.workflow_id, "terminate")
        finally:
            await pause
        return pause.result()

    async def pause_script(self, random):
        seconds = random.choice([0.5, GRACE, 3 * GRACE])
        return await self._pause(await self._host_of(_in_script, 0.5), seconds)

    async def restart_server(self, random):
        return await self._restart(self._cluster.server, random.choice([0, 0, 1, GRACE]))

    async def kill_history(self, random):
        """The longest outage is enough for the other process to take over its shards."""
        history = random.choice(self._cluster.server.histories)
        return f"{history.name} {await self._restart(history, random.choice([0, 1, 3 * GRACE]))}"

    async def restart_database(self, random):
        return await self._restart(self._cluster.server.database, random.choice([0, 1, GRACE]))

    async def terminate_holder(self, random):
        # Its activity would run well into the next hold, if nothing stopped it.
        heartbeat = random.random() < 0.3
        section = await self._detain_one_of(self._to_terminate, 4 * GRACE, heartbeat=heartbeat)
        return await self._end(section.workflow_id, "terminate")

    async def cancel_holder(self, random):
        section = await self._detain_one_of(self._to_cancel, GRACE)
        return await self._end(section.workflow_id, "cancel")

    async def terminate_child(self, random):
        """The holder lives on and releases, while the child's activity is still running."""
        section = await self._detain(
            lambda s: s.runner_id != s.workflow_id, 2 * GRACE, heartbeat=False
        )
        await self._client.get_workflow_handle(section.runner_id).terminate()
        return f"the {section.start} of {section.holder}"

    async def terminate_waiter(self, random):
        return await self._end(await self._waiter(random), "terminate")

    async def cancel_waiter(self, random):
        return await self._end(await self._waiter(random), "cancel")

    async def end_scripts_proxy(self, random):
        section = await self._detain(_in_script, 4 * GRACE)
        async with asyncio.timeout(_AIM_SECONDS):
            occupancy = await query_occupancy(self._client, _lock_of(section))
        for ticket in (holder.ticket for holder in occupancy.holders):
            if ticket.token == section.token:
                return await self._end(ticket.workflow_id, random.choice(["terminate", "cancel"]))
        raise TimeoutError("its lease has already ended")

    async def outstay_lease(self, random):
        return (await self._detain(lambda s: s.short_lease, SHORT_LEASE + 2 * GRACE)).holder

    async def time_out_activity(self, random):
        """The server gives up on an attempt that is still running, and starts another."""
        seconds = HEARTBEAT_TIMEOUT + 2 * GRACE
        section = await self._detain(lambda s: s.via == HEARTBEATING, seconds, heartbeat=False)
        return section.holder

    async def fail_tasks(self, random):
        node = random.choice(self._cluster.workers)
        async with node.troubled:
            await self._detain(lambda section: section.pid == node.process.pid, 0)
            node.send(signal.SIGUSR1)
        return node.name

    async def force_rollover(self, random):
        lock = self._client.get_workflow_handle(await self._held_lock(random, 1))
        async with asyncio.timeout(_AIM_SECONDS):
            before = (await lock.describe()).run_id
            while (await lock.describe()).run_id == before:
                await asyncio.gather(*(lock.signal(WAKE_SIGNAL) for _ in range(10)))
        return lock.id

    async def terminate_lock(self, random):
        if random.random() < 0.5:
            lock_id = await self._held_lock(random, GRACE)
        else:
            lock_id = random.choice(LOCK_IDS)
        await self._client.get_workflow_handle(lock_id).terminate()
        return lock_id

    async def reset_lock(self, random):
        return await self._reset_lock(await self._held_lock(random, GRACE), random)

    async def terminate_at_hand_over(self, random):
        job, _ = await self._hand_over(random)
        return await self._end(job.id, "terminate")

    async def reset_at_hand_over(self, random):
        """The job goes back to the task that handed the lease over, or to one just after that."""
        old_run, signalled = await self._hand_over(random)
        events = (await old_run.fetch_history()).events
        first = signalled.workflow_task_completed_event_id
        points = [(t, old_run.run_id) for t in completed_tasks(events) if t.event_id >= first]
        continued = events[-1].workflow_execution_continued_as_new_event_attributes
        if run_id := continued.new_execution_run_id:
            history = await self._client.get_workflow_handle(
                old_run.id, run_id=run_id
            ).fetch_history()
            points += [(task, run_id) for task in completed_tasks(history.events)[:1]]
        self.victims.setdefault(old_run.id, set()).add("reset")
        await reset_to(
            self._client,
            old_run.id,
            *random.choice(points),
            reset_reapply_exclude_types=_NO_UPDATES,
        )
        return old_run.id

    async def stop_lock_at_hand_over(self, random):
        _, signalled = await self._hand_over(random)
        lock_id = signalled.workflow_execution.workflow_id
        if random.random() < 0.5:
            return await self._reset_lock(lock_id, random)
        await self._client.get_workflow_handle(lock_id).terminate()
        return lock_id

    async def remove_member(self, random):
        name = (await self._detain(lambda section: section.resource in MEMBERS, 0.5)).resource
        async with self._changing_members:
            await self._cluster.change_member(name, remove=True)
            await asyncio.sleep(random.random())
            await self._cluster.change_member(name)
        return name

    async def drain_member(self, random):
        name = (await self._detain(lambda section: section.pooled, 0.5)).resource
        async with self._changing_members:
            await self._cluster.set_drained(name, True)
            try:
                await self._maybe_stop(Address("pool", NAMESPACE, POOL).lock_id, random)
                await asyncio.sleep(_TOKEN_LAG_SECONDS + 2)
            finally:
                await self._cluster.set_drained(name, False)
        return name

    async def resize(self, random):
        """Afterwards as many sections stay inside as can, to show what size the semaphore has."""
        async with self._resizing:
            await self._detain(_in_semaphore, 1)
            permits = next(self._sizes)
            await self._cluster.resize(permits)
            await self._maybe_stop(Address("semaphore", NAMESPACE, SEATS).lock_id, random)
            await asyncio.sleep(_TOKEN_LAG_SECONDS)
            crowd = (self._detain(_in_semaphore, 1.5) for _ in range(PERMITS + 1))
            await asyncio.gather(*crowd, return_exceptions=True)
        return f"to {permits}"

    async def _maybe_stop(self, lock_id, random):
        """A setting has to outlast the run that took it."""
        with suppress(RPCError, TimeoutError):
            match random.choice(["terminate", "reset", None]):
                case "terminate":
                    await self._client.get_workflow_handle(lock_id).terminate()
                case "reset":
                    await self._reset_lock(lock_id, random)

    async def _reset_lock(self, lock_id, random):
        history = await self._client.get_workflow_handle(lock_id).fetch_history()
        if not (tasks := completed_tasks(history.events)):
            raise TimeoutError("its run has only just begun")
        await reset_to(self._client, lock_id, random.choice(tasks), history.run_id)
        return lock_id

    async def _hand_over(self, random):
        """Wait until a run hands a lease over, or a moment more. Give the run and its signal."""
        async with asyncio.timeout(_AIM_SECONDS):
            while True:
                section = await self._detain(lambda s: s.hold == CARRIED, 0.2)
                latest = await self._client.get_workflow_handle(section.workflow_id).describe()
                run = self._client.get_workflow_handle(latest.id, run_id=latest.run_id)
                async for event in run.fetch_history_events(wait_new_event=True):
                    sent = event.signal_external_workflow_execution_initiated_event_attributes
                    if _hands_over(sent):
                        await asyncio.sleep(random.choice([0, 0, 0.05, 0.2]))
                        return run, sent

    async def _held_lock(self, random, seconds):
        section = await self._detain(lambda _: True, seconds)
        if section.resource in MEMBERS and random.random() < 0.6:
            return Address("pool", NAMESPACE, POOL).lock_id
        return _lock_of(section)

    async def _detain(self, wanted, seconds, **orders):
        return await asyncio.wait_for(self._store.detain(wanted, seconds, **orders), _AIM_SECONDS)

    async def _detain_one_of(self, remaining, seconds, **orders):
        """Detain a section with one of the ``remaining`` ways, so a fault meets each in turn."""
        if not remaining:
            remaining.update(self._ways)
        aims = set(remaining)
        try:
            section = await self._detain(lambda s: aims.intersection(s.ways), seconds, **orders)
        except TimeoutError:
            remaining.clear()
            raise
        remaining.difference_update(section.ways)
        return section

    def _node(self, section):
        for node in self._cluster.nodes:
            if node.process.pid == section.pid:
                return node
        raise TimeoutError("another fault has killed its process")

    async def _host_of(self, wanted, seconds):
        return self._node(await self._detain(wanted, seconds))

    async def _kill(self, node):
        async with node.troubled:
            self._cluster.expect_alive(node)
            await node.kill()
            await node.start()
        return node.name

    async def _restart(self, part, seconds):
        """Kill a part of the server under a holder. One is down at a time, so each can start."""
        async with self._server_down:
            await self._detain(lambda _: True, 2)
            await part.kill()
            await asyncio.sleep(seconds)
            await part.start()
        return f"killed, and started after {seconds:g} s"

    async def _pause(self, node, seconds):
        async with node.troubled:
            await node.pause(seconds)
        return f"{node.name} for {seconds:g} s"

    async def _waiter(self, random):
        async with asyncio.timeout(_AIM_SECONDS):
            while True:
                state = await query_state(self._client, random.choice(LOCK_IDS))
                if callers := [t for t in state.waiters if not t.request.loan] if state else []:
                    return random.choice(callers).workflow_id

    async def _end(self, workflow_id, how):
        # Noted first: a call that fails may have had its effect.
        self.victims.setdefault(workflow_id, set()).add(how)
        await getattr(self._client.get_workflow_handle(workflow_id), how)()
        return workflow_id


CLUSTER_FAULTS = ["kill_history", "restart_database"]
"""The faults that need a real cluster."""
FAULTS = [
    name
    for name in vars(Nemesis)
    if not name.startswith("_") and name not in ("inflict", *CLUSTER_FAULTS)
]
"""The faults that work on any server."""


def _hands_over(sent):
    if sent.signal_name != CUSTODY_SIGNAL:
        return False
    return decode(sent.input.payloads[0], Custody).stage == Custody.HANDED_OVER


def _in_workflow(section):
    return section.via != SCRIPT


def _in_script(section):
    return section.via == SCRIPT


def _in_semaphore(section):
    return section.resource == SEATS


def _lock_of(section):
    kind = "mutex" if section.permits == 1 else "semaphore"
    return Address(kind, NAMESPACE, section.resource).lock_id
