"""A host of the release acts on no request or setting that it does not understand."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from temporal_threads import LockError, ResourcePool, Semaphore, ThreadsPlugin
from temporal_threads.locks.delivery.client import deliver
from temporal_threads.locks.delivery.messages import delivery_of
from temporal_threads.locks.protocol import ACQUIRE_LOCK_SIGNAL_NAME, DEFAULT_TASK_QUEUE, Address
from temporal_threads.proto.locks_pb2 import Release
from temporal_threads.runtime.tuning import Tuning
from temporal_threads_dev_server import DevServer
from tests.upgrade.contest import result_of, until
from tests.upgrade.new_requests import DEFAULTS, KINDS, NewCaller, request_for
from tests.upgrade.programs import MEMBERS

pytestmark = pytest.mark.starts_server

_TOO_NEW = "needs protocol version 3"


class Fleet:
    """A server, and today's callers in this process, which hosts no locks."""

    def __init__(self, server, client, plain):
        self.client, self.plain = client, plain
        self.hosting = [f"--address={server.address}", "--task-queue=hosts", "--host-locks"]

    async def prepare(self, namespace, kind):
        """Give the ID of the lock "r" in a namespace, and members to a pool."""
        if kind == "pool":
            await self.pool(namespace).add_all(MEMBERS, labels={"os": "linux"})
        return Address(kind, namespace, "r").lock_id

    def pool(self, namespace):
        return ResourcePool(namespace, "r", client=self.client)

    async def call(self, name, namespace):
        return await self.client.start_workflow(
            NewCaller.run, args=[name, namespace], id=f"{namespace}/{name}", task_queue="q"
        )

    async def script(self, name, namespace):
        async with request_for(name, namespace, self.client):
            return name

    async def holds(self, caller):
        await until(f"{caller.id} holds", lambda: caller.query(NewCaller.holds))

    async def finish(self, caller):
        await caller.signal(NewCaller.leave)
        await result_of(self.client, caller.id)

    async def events(self, workflow_id):
        try:
            return (await self.plain.get_workflow_handle(workflow_id).fetch_history()).events
        except RPCError as error:
            assert error.status == RPCStatusCode.NOT_FOUND
            return []

    async def refused_by_the_release(self, workflow_id):
        async def has_failed_a_task():
            failures = (
                e.workflow_task_failed_event_attributes for e in await self.events(workflow_id)
            )
            return any(_TOO_NEW in str(each.failure) for each in failures)

        await until(f"the release has refused a task of {workflow_id}", has_failed_a_task)

    async def has_granted(self, lock_id):
        events = await self.events(lock_id)
        sent = (e.signal_external_workflow_execution_initiated_event_attributes for e in events)
        return any(each.signal_name == ACQUIRE_LOCK_SIGNAL_NAME for each in sent)

    async def proxies(self):
        listed = self.plain.list_workflows(
            "WorkflowType = 'temporal-threads.proxy' AND ExecutionStatus = 'Running'"
        )
        return [each.id async for each in listed]

    async def state(self, lock_id):
        """Give the table, once the lock has recovered it."""
        handle = self.plain.get_workflow_handle(lock_id)

        async def has_recovered():
            return "next_token" in await handle.query("status")

        await until(f"{lock_id} has its table", has_recovered)
        return await handle.query("status")


@pytest.fixture
def fleet():
    @asynccontextmanager
    async def running(**tuning):
        # A failed workflow task is retried once its timeout has passed.
        settings = {"history.defaultWorkflowTaskTimeout": "3s"}
        plugin = ThreadsPlugin(host_locks=False, tuning=Tuning(**tuning))
        async with DevServer(dynamic_config=settings) as server:
            client = await Client.connect(server.address, plugins=[plugin])
            runner = UnsandboxedWorkflowRunner()
            async with Worker(
                client, task_queue="q", workflows=[NewCaller], workflow_runner=runner
            ):
                yield Fleet(server, client, await Client.connect(server.address))

    return running


async def test_the_release_grants_no_new_request_and_a_newer_host_then_does(fleet, release, today):
    async with fleet() as fleet:
        async with release.worker(*fleet.hosting, killed=True):
            for name, kind in DEFAULTS.items():
                await fleet.prepare(name, kind)
                await fleet.finish(await fleet.call(name, name))
                assert await fleet.script(name, name) == name

            locks = {name: await fleet.prepare(name, kind) for name, kind in KINDS.items()}
            others = [await fleet.prepare(f"script {n}", kind) for n, kind in KINDS.items()]
            callers = [await fleet.call(name, name) for name in KINDS]
            scripts = asyncio.gather(*(fleet.script(name, f"script {name}") for name in KINDS))

            async def every_script_has_asked():
                # A group has a proxy workflow for each member.
                return len(await fleet.proxies()) == len(KINDS) + 1

            await until("every script has asked", every_script_has_asked)
            for workflow_id in (*locks.values(), *await fleet.proxies()):
                await fleet.refused_by_the_release(workflow_id)
            assert not [
                each for each in (*locks.values(), *others) if await fleet.has_granted(each)
            ]
        async with today.worker(*fleet.hosting):
            await asyncio.gather(*map(fleet.finish, callers))
            assert await scripts == list(KINDS)


async def test_the_release_does_not_ignore_a_resize_or_a_drain(fleet, release, today):
    async with fleet(try_answer_seconds=3) as fleet:
        semaphore, pool = Semaphore("n", client=fleet.client), fleet.pool("n")
        async with release.worker(*fleet.hosting, killed=True):
            locks = [await fleet.prepare("n", kind) for kind in ("semaphore", "pool")]
            changes = semaphore.resize("r", permits=1), pool.drain(MEMBERS[0])
            for refusal in await asyncio.gather(*changes, return_exceptions=True):
                assert isinstance(refusal, LockError) and "has not confirmed it" in str(refusal)
            callers = [await fleet.call(f"default {kind}", "n") for kind in ("semaphore", "pool")]
            for lock_id in locks:
                await fleet.refused_by_the_release(lock_id)
                assert not await fleet.has_granted(lock_id)
        async with today.worker(*fleet.hosting):
            await asyncio.gather(*map(fleet.holds, callers))
            sized, drained = [await fleet.state(lock_id) for lock_id in locks]
            assert (sized["permits"], drained["holders"][0]["member"]) == (1, MEMBERS[1])


async def test_the_release_forgets_no_new_lease_or_setting_of_a_terminated_lock(
    fleet, release, today, capfd
):
    def essentials(state):
        holders = [(each["token"], each["request"]) for each in state.get("holders", [])]
        drains = {each["name"]: each.get("drain") for each in state.get("members", [])}
        return holders, drains, state.get("permits")

    async with fleet() as fleet:
        async with today.worker(*fleet.hosting):
            locks = [await fleet.prepare(name, kind) for name, kind in KINDS.items()]
            callers = [await fleet.call(name, name) for name in KINDS]
            locks += [await fleet.prepare("set", kind) for kind in ("semaphore", "pool")]
            await Semaphore("set", client=fleet.client).resize("r", permits=1)
            await fleet.pool("set").drain(MEMBERS[0])
            await asyncio.gather(*map(fleet.holds, callers))
            before = [essentials(await fleet.state(lock_id)) for lock_id in locks]
        for lock_id in locks:
            await fleet.plain.get_workflow_handle(lock_id).terminate()
            nothing = delivery_of(Address.of(lock_id, None), Release(), lock_id)
            await deliver(fleet.plain, DEFAULT_TASK_QUEUE, nothing)
        logged = [capfd.readouterr().err[:0]]

        async def release_refuses_each():
            logged.append(capfd.readouterr().err)
            attempts = "".join(logged).split("Completing activity as failed")
            refused = [each for each in attempts if _TOO_NEW in each]
            return all(any(repr(lock_id) in each for each in refused) for lock_id in locks)

        async with release.worker(*fleet.hosting, killed=True):
            await until("the release has refused to recover each lock", release_refuses_each)
        async with today.worker(*fleet.hosting):
            assert [essentials(await fleet.state(lock_id)) for lock_id in locks] == before
            await asyncio.gather(*map(fleet.finish, callers))
