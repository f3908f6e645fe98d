"""Choosing the server that a command talks to, and making the client for it."""

import asyncio
import contextlib
import dataclasses
import inspect
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfigProfile
from temporalio.service import RPCError, RPCStatusCode

from temporal_threads import ThreadsPlugin
from temporal_threads.cli.errors import CommandError, UsageError, local_error, require_utf8
from temporal_threads.cli.modules import load_module, split_target
from temporal_threads.compat import error_texts
from temporal_threads_dev_server import DevServer

Origin = Literal["configured", "local", "throwaway"]


def local_address() -> str:
    """Return the address at which ``dev`` listens, and which other commands try by default."""
    return os.environ.get("TEMPORAL_THREADS_LOCAL_ADDRESS") or "127.0.0.1:7233"


@dataclass(frozen=True)
class Session:
    """A command's connected client, which has ``plugin`` exactly once.

    ``origin`` says how the server was chosen, and ``server`` is set if it is a throwaway one.
    """

    client: Client
    plugin: ThreadsPlugin
    origin: Origin
    server: DevServer | None = None

    def __str__(self) -> str:
        address = self.client.service_client.config.target_host
        article = "a" if self.origin == "throwaway" else "the"
        return f"{article} {self.origin} server at {address}, namespace {self.client.namespace}"


@dataclass(frozen=True)
class Connection:
    """The connection options as the user typed them. ``open`` turns them into a ``Session``.

    The root command leaves the options typed before the subcommand in typer's ``context.obj``.
    """

    address: str | None = None
    namespace: str | None = None
    profile: str | None = None
    client: str | None = None
    lock_task_queue: str | None = None
    host_locks: bool | None = None

    def __post_init__(self) -> None:
        # Taking the default instead would lead to another server, whose locks exclude nobody here.
        for name, value in vars(self).items():
            if name != "client":
                require_utf8(value)
            if value == "":
                raise UsageError(
                    f"--{name.replace('_', '-')} is empty: if it comes from a variable, set that "
                    "variable"
                )

    def with_defaults(self, earlier: Self) -> Self:
        """Return these options, with the missing ones taken from ``earlier``."""
        given = {key: value for key, value in vars(self).items() if value is not None}
        return dataclasses.replace(earlier, **given)

    @contextlib.asynccontextmanager
    async def open(self, *, throwaway: bool = False) -> AsyncIterator[Session]:
        """Connect to the configured server, else the local one, else a throwaway one if allowed.

        A configured server that does not answer is an error, never a reason to use another.
        """
        factory = self._factory()
        settings = self._settings()
        if factory is not None and not inspect.signature(factory).parameters:
            if self.address or self.namespace or self.profile:
                raise UsageError(
                    f"{self.client} takes no arguments, so it would ignore --address, --namespace "
                    "and --profile: let it take **options, and pass them to Client.connect"
                )
            yield await self._connect(factory, {}, "configured")
        elif "target_host" in settings:
            yield await self._connect(factory, settings, "configured")
        elif await _listens(address := local_address()):
            yield await self._connect(factory, {**settings, "target_host": address}, "local")
        elif throwaway:
            if self.host_locks is False:
                raise UsageError("--no-host-locks needs a server that has hosts: pass --address")
            namespace = settings["namespace"]
            async with DevServer(namespaces=[namespace]) as server:
                settings = {"target_host": server.address, "namespace": namespace}
                session = await self._connect(factory, settings, "throwaway")
                yield dataclasses.replace(session, server=server)
        else:
            raise CommandError(
                f"no server is configured, and none listens at {address}: "
                "start one with `temporal-threads dev`, or pass --address"
            )

    async def offline(self) -> Client:
        """Return a client that never connects, for its converter, plugins and interceptors."""
        factory = self._factory()
        settings = {"target_host": local_address(), **self._settings(), "lazy": True}
        if factory is not None and not inspect.signature(factory).parameters:
            settings = {}
        return (await self._connect(factory, settings, "configured")).client

    def _settings(self) -> dict[str, Any]:
        """Merge the options with Temporal's profile and environment, for ``Client.connect``."""
        try:
            profile = ClientConfigProfile.load(self.profile)
            profile = dataclasses.replace(
                profile,
                address=self.address or profile.address,
                namespace=self.namespace or profile.namespace or "default",
            )
            return dict(profile.to_client_connect_config())
        except (RuntimeError, OSError) as error:
            raise CommandError(f"cannot load Temporal's client configuration: {error}") from error

    def _factory(self) -> Callable[..., object] | None:
        """Import the function that ``--client`` names, if that option was given."""
        if self.client is None:
            return None
        source, name = split_target(self.client)
        if name is None:
            raise UsageError(f"--client takes MODULE:FACTORY, not {self.client}")
        factory: Callable[..., object] | None = getattr(load_module(source), name, None)
        if not callable(factory):
            raise UsageError(f"{source} has no function {name}")
        return factory

    async def _connect(
        self, factory: Callable[..., object] | None, settings: dict[str, Any], origin: Origin
    ) -> Session:
        if factory is None:
            try:
                client = await Client.connect(**settings)
            except (RuntimeError, ValueError) as error:
                reason = error_texts.connection_failure_reason(error)
                raise CommandError(
                    f"cannot connect to {settings['target_host']}: {reason}"
                ) from error
        else:
            try:
                made = factory(**settings)
                made = await made if inspect.isawaitable(made) else made
            except Exception as error:
                raise local_error(f"{self.client} failed", error) from error
            if not isinstance(made, Client):
                raise CommandError(f"{self.client} returned {type(made).__name__}, not a Client")
            client = made
        if not settings.get("lazy"):
            await _require_namespace(client)
        return Session(*self._with_plugin(client), origin)

    def _with_plugin(self, client: Client) -> tuple[Client, ThreadsPlugin]:
        """Return the client and its ``ThreadsPlugin``, after adding one if it has none."""
        config = client.config()
        given: dict[str, Any] = {
            name: value
            for name in ("lock_task_queue", "host_locks")
            if (value := getattr(self, name)) is not None
        }
        for plugin in config["plugins"]:
            if isinstance(plugin, ThreadsPlugin):
                if name := next(iter(given), None):
                    option = ("" if given[name] else "no-") + name.replace("_", "-")
                    raise UsageError(
                        f"{self.client} adds its own ThreadsPlugin: "
                        f"set {name} there, and leave out --{option}"
                    )
                return client, plugin
        plugin = ThreadsPlugin(**given)
        config["plugins"] = [*config["plugins"], plugin]
        return Client(**config), plugin


async def _listens(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        _, writer = await asyncio.open_connection(host, port)
    except OSError:
        return False
    writer.close()
    return True


async def _require_namespace(client: Client) -> None:
    request = DescribeNamespaceRequest(namespace=client.namespace)
    try:
        await client.workflow_service.describe_namespace(request, retry=True)
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            address = client.service_client.config.target_host
            raise CommandError(f"{address} has no namespace {client.namespace}") from error
        # Credentials that may poll and start workflows may still lack the right to describe a
        # namespace, so a refusal proves nothing.
        if error.status != RPCStatusCode.PERMISSION_DENIED:
            raise
