"""A real Temporal cluster on loopback: the makers' server in several processes, on PostgreSQL."""

import asyncio
import json
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest, RegisterNamespaceRequest
from temporalio.service import ConnectConfig, RPCError, ServiceClient

from temporal_threads_dev_server.ports import HOST, require_free
from tests.cluster.postgres import USER, Postgres
from tests.cluster.service import ClusterError, Service, free_ports, run_step

PROGRAMS = Path(__file__).parents[2] / ".tools" / "cluster" / "bin"
SHARDS = 8
"""Few, as each costs CPU when idle, but enough that every history process is likely to own some."""

_NAMESPACE = "default"
_DATABASES = ("temporal", "visibility")
_ROLES = ("frontend", "history", "matching", "worker")
_HEALTH_NAMES = {
    "frontend": "temporal.api.workflowservice.v1.WorkflowService",
    "history": "temporal.api.workflowservice.v1.HistoryService",
}
# Otherwise the server reports its version to its makers.
_SETTINGS = {"frontend.enableServerVersionCheck": False}


class TemporalCluster:
    """A cluster with stock settings and the namespace ``default``, as an async context manager.

    One process runs the frontend, matching and worker services, and each of ``histories`` runs a
    history service. The data, the configuration and the logs are kept in ``directory``.

    As with a ``DevServer``, ``kill`` and ``start`` crash and restart the whole server. They leave
    ``database`` running. It and each of ``histories`` have the same two methods.
    """

    def __init__(self, directory, *, port=None, histories=2, dynamic_config=None):
        if not (PROGRAMS / "server").exists():
            raise ClusterError(f"the server is not built in {PROGRAMS}: run `make cluster`")
        self._directory = directory
        self._dynamic_config = {**_SETTINGS, **(dynamic_config or {})}
        self._ports = (each for each in free_ports() if each != port)
        self._port = port or next(self._ports)
        require_free(self._port)
        self.address = f"{HOST}:{self._port}"
        self.database = Postgres(directory, next(self._ports))
        self.frontend = self._service("frontend", self._port, "frontend", "matching", "worker")
        self.histories = [
            self._service(f"history-{number}", next(self._ports), "history")
            for number in range(histories)
        ]
        self._services = [self.frontend, *self.histories]
        self.parts = [self.database, *self._services]

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.database.kill)
            stack.push_async_callback(self.kill)
            await self.database.create()
            await self.database.start()
            await self._create_schemas()
            settings = {key: [{"value": value}] for key, value in self._dynamic_config.items()}
            self._write("dynamic", settings)
            # The first process to start writes the cluster's own records, and two would conflict.
            await self.frontend.start()
            await _start_together(self.histories)
            await self._create_namespace()
            self._running = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info):
        await self._running.aclose()

    async def start(self):
        await _start_together(self._services)

    async def kill(self):
        await asyncio.gather(*(service.kill() for service in self._services))

    async def watch(self):
        """Raise when any of its processes exits."""
        await _all_or_first_error(part.watch() for part in self.parts)

    def _service(self, name, port, *roles):
        """Configure a process whose first role listens on ``port``."""
        # A process can reach only the roles that its configuration names. It learns from the
        # other members where they are, so the ports of roles that it does not run go unused.
        ports = {role: next(self._ports) for role in _ROLES} | {roles[0]: port}
        config = self._write(name, self._config(ports))
        command = [str(PROGRAMS / "server"), f"--config-file={config}", "--allow-no-auth", "start"]
        command += [f"--service={role}" for role in roles]
        is_ready = partial(_is_serving, port, _HEALTH_NAMES[roles[0]])
        return Service(name, command, is_ready, self._directory / f"{name}.log")

    def _config(self, ports):
        store = {
            "pluginName": "postgres12",
            "connectAddr": f"{HOST}:{self.database.port}",
            "connectProtocol": "tcp",
            "user": USER,
            "password": self.database.password,
            "maxConns": 10,
            "maxIdleConns": 10,
        }
        listeners = {
            role: {"grpcPort": port, "membershipPort": next(self._ports), "bindOnIP": HOST}
            for role, port in ports.items()
        }
        only_cluster = {"enabled": True, "initialFailoverVersion": 1, "rpcAddress": self.address}
        return {
            "log": {"stdout": True, "level": "info"},
            "persistence": {
                "defaultStore": "temporal",
                "visibilityStore": "visibility",
                "numHistoryShards": SHARDS,
                "datastores": {db: {"sql": {**store, "databaseName": db}} for db in _DATABASES},
            },
            "global": {"membership": {"broadcastAddress": HOST}},
            "services": {role: {"rpc": rpc} for role, rpc in listeners.items()},
            "publicClient": {"hostPort": self.address},
            "clusterMetadata": {
                "failoverVersionIncrement": 10,
                "masterClusterName": "active",
                "currentClusterName": "active",
                "clusterInformation": {"active": only_cluster},
            },
            "dynamicConfigClient": {
                "filepath": str(self._directory / "dynamic.yaml"),
                "pollInterval": "60s",
            },
        }

    def _write(self, name, config):
        """Write a configuration file that only this user can read. JSON is also YAML."""
        path = self._directory / f"{name}.yaml"
        path.touch(mode=0o600)
        path.write_text(json.dumps(config, indent=2))
        return path

    async def _create_schemas(self):
        tool = [str(PROGRAMS / "sql"), "--plugin=postgres12", f"--user={USER}"]
        tool += [f"--endpoint={HOST}", f"--port={self.database.port}"]
        for name in _DATABASES:
            for step in (
                ["create-database"],
                ["setup-schema", "--version=0.0"],
                ["update-schema", f"--schema-name=postgresql/v12/{name}"],
            ):
                await run_step(
                    f"set up the database {name}",
                    [*tool, f"--database={name}", *step],
                    self._directory / "schema.log",
                    SQL_PASSWORD=self.database.password,
                )

    async def _create_namespace(self):
        service = (await ServiceClient.connect(ConnectConfig(self.address))).workflow_service
        request = RegisterNamespaceRequest(
            namespace=_NAMESPACE, workflow_execution_retention_period=timedelta(days=1)
        )
        await service.register_namespace(request, retry=True)
        probe = DescribeTaskQueueRequest(namespace=_NAMESPACE, task_queue={"name": "probe"})
        async with asyncio.timeout(60):
            while True:
                with suppress(RPCError):
                    return await service.describe_task_queue(probe)
                await asyncio.sleep(0.2)


async def _start_together(services):
    """A process that starts waits for those that were lately members, so none can go first."""
    await _all_or_first_error(service.start() for service in services)


async def _all_or_first_error(coroutines):
    try:
        async with asyncio.TaskGroup() as tasks:
            for coroutine in coroutines:
                tasks.create_task(coroutine)
    except* ClusterError as errors:
        raise errors.exceptions[0] from None


async def _is_serving(port, health_name):
    try:
        _, writer = await asyncio.open_connection(HOST, port)
        writer.close()
        client = await ServiceClient.connect(ConnectConfig(f"{HOST}:{port}"))
        return await client.check_health(service=health_name, timeout=timedelta(seconds=5))
    except (OSError, RuntimeError, RPCError):
        return False
