"""The processes of a fault run: a server or a real cluster, workers, scripts and the store."""

import asyncio
import os
import signal
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from temporalio.client import Client
from temporalio.service import RetryConfig, RPCError

from temporal_threads.locks.delivery.client import deliver
from temporal_threads.locks.delivery.messages import delivery_of
from temporal_threads.locks.delivery.settings import UNCONFIRMED, refusal_of_setting
from temporal_threads.locks.protocol import DEFAULT_TASK_QUEUE, LAB_VERSION, VERSION, Address
from temporal_threads.proto.locks_pb2 import Drain, Member, Request, Resize
from temporal_threads_dev_server import DevServer
from temporal_threads_dev_server.process import child_process
from tests.cluster.temporal import TemporalCluster
from tests.faults.node import BUG
from tests.faults.store import Store
from tests.faults.workload import MEMBERS, NAMESPACE, POOL, SEATS

_ROOT = Path(__file__).parents[2]
# The imports take a while, and a signal that comes meanwhile has to wait for its handler.
_LAUNCH = (
    "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1]); "
    "from tests.faults.node import start; start()"
)
# A task that a dead worker took is retried after this, and not after 10 s.
_SERVER_SETTINGS = {"history.defaultWorkflowTaskTimeout": "3s"}
_NONDETERMINISM = "TMPRL1100"
_CONFIRMATION_SECONDS = 5


class Node:
    """A worker or a script, through all its lives."""

    def __init__(self, role, name, seed, arguments, directory):
        self.role, self.name = role, name
        self.log = directory / f"{name}.log"
        self.troubled = asyncio.Lock()
        """Held by the fault that is pausing or killing it."""
        self.process = None
        self._seed, self._arguments = seed, arguments
        self._lives = 0
        self._life = AsyncExitStack()

    async def start(self):
        self._lives += 1
        seed = f"--seed={self._seed}/{self.name}/{self._lives}"
        command = [sys.executable, "-c", _LAUNCH, self.role, seed, *self._arguments]
        path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
        with self.log.open("ab") as output:
            self.process = await self._life.enter_async_context(
                child_process(command, env={**os.environ, "PYTHONPATH": path}, output=output)
            )

    async def kill(self):
        await self._life.aclose()

    def send(self, number):
        with suppress(ProcessLookupError):
            self.process.send_signal(number)

    async def pause(self, seconds):
        self.send(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            self.send(signal.SIGCONT)

    async def finish(self):
        self.send(signal.SIGTERM)
        return await self.process.wait()


class Cluster:
    """All the processes of one run, and the run's own connections to them."""

    def __init__(self, server, client, client_without_retries, store):
        self.server, self.client, self.store = server, client, store
        self.client_without_retries = client_without_retries
        self.workers, self.scripts = [], []
        self._crashes = {}

    @classmethod
    @asynccontextmanager
    async def running(cls, plan, directory):
        store = Store()
        async with AsyncExitStack() as stack:
            port = await stack.enter_async_context(store.serving())
            if plan.cluster:
                server = TemporalCluster(directory, dynamic_config=_SERVER_SETTINGS)
                await stack.enter_async_context(server)
            else:
                server = DevServer(db_file=directory / "server.db", dynamic_config=_SERVER_SETTINGS)
                await server.start()
                stack.push_async_callback(server.kill)
            once = await Client.connect(server.address, retry_config=RetryConfig(max_retries=1))
            cluster = cls(server, await Client.connect(server.address), once, store)
            arguments = [f"--address={server.address}", f"--store={port}"]
            arguments += [f"--plant={plan.plant}"] if plan.plant else []
            arguments += ["--ways", *plan.ways]
            for role, nodes, count in (
                ("worker", cluster.workers, plan.workers),
                ("script", cluster.scripts, plan.scripts),
            ):
                for number in range(count):
                    nodes.append(Node(role, f"{role}-{number}", plan.seed, arguments, directory))
                    stack.push_async_callback(nodes[-1].kill)
                    await nodes[-1].start()
            for name in MEMBERS:
                await cluster.change_member(name)
            yield cluster

    @property
    def nodes(self):
        return [*self.workers, *self.scripts]

    async def change_member(self, name, *, remove=False):
        member = Member(version=VERSION, name=name, labels=MEMBERS[name], remove=remove)
        pool = Address("pool", NAMESPACE, POOL)
        member.mutex_id = pool.member(name).lock_id
        delivery = delivery_of(pool, member)
        await persist(lambda: deliver(self.client, DEFAULT_TASK_QUEUE, delivery))

    async def resize(self, permits):
        request = Request(version=LAB_VERSION, resize=Resize(permits=permits))
        with self.store.sizes[SEATS].changing_to(permits):
            await self._set(delivery_of(Address("semaphore", NAMESPACE, SEATS), request))

    async def set_drained(self, name, is_drained):
        change = {"drain": Drain(by="the nemesis")} if is_drained else {"restore": True}
        member = Member(version=LAB_VERSION, name=name, **change)
        with self.store.drains[name].changing_to(is_drained):
            await self._set(delivery_of(Address("pool", NAMESPACE, POOL), member))

    async def _set(self, setting):
        """Send it until it is confirmed, as only that starts a terminated lock's successor."""
        refusal = UNCONFIRMED
        while refusal == UNCONFIRMED:
            await persist(lambda: deliver(self.client, DEFAULT_TASK_QUEUE, setting, "the nemesis"))
            refusal = await refusal_of_setting(self.client, setting, _CONFIRMATION_SECONDS)
        assert not refusal, refusal

    def expect_alive(self, node):
        if node.process.returncode is not None:
            self.crashed(node)

    def crashed(self, node):
        self._crashes[node.process.pid] = f"{node.name} exited with {node.process.returncode}"

    def bugs(self):
        """Processes that died unasked, and workflow tasks that failed with no help."""
        found = list(self._crashes.values())
        if isinstance(self.server, TemporalCluster):
            found += [
                f"{part.name} exited unasked" for part in self.server.parts if part.has_crashed
            ]
        for node in self.nodes:
            lines = node.log.read_text(errors="replace").splitlines()
            found += [f"{node.name}: {x}" for x in lines if BUG in x or _NONDETERMINISM in x]
        return found


async def persist(call):
    """Repeat a call through the server's outages."""
    while True:
        with suppress(RPCError):
            return await call()
        await asyncio.sleep(0.2)
