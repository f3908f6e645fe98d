"""The servers behind the fixtures. None depends on any test's event loop."""

import asyncio
import dataclasses
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from temporalio.envconfig import ClientConfigProfile

from temporal_threads_dev_server import DevServer, TimeSkippingServer

ServerT = TypeVar("ServerT", DevServer, TimeSkippingServer)


@contextmanager
def running(server: ServerT) -> Iterator[ServerT]:
    """Start ``server`` on a thread of its own, so that tests on any loop can share it."""
    with ThreadPoolExecutor(1) as thread:
        runner = asyncio.Runner()
        try:
            thread.submit(runner.run, server.start()).result()
            yield server
        finally:
            thread.submit(runner.run, server.stop()).result()
            thread.submit(runner.close).result()


@dataclasses.dataclass(frozen=True)
class ExistingServer:
    """A server that somebody else runs, with the options of ``Client.connect`` that it needs."""

    address: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def configured(cls, address: str | None, namespace: str | None, profile: str | None) -> Self:
        """Complete these settings from Temporal's profile and environment variables.

        Raises:
            ValueError: They cannot be loaded, or give no address.
        """
        try:
            loaded = ClientConfigProfile.load(profile)
            settings = dataclasses.replace(
                loaded,
                address=address or loaded.address,
                namespace=namespace or loaded.namespace or "default",
            )
            options: dict[str, Any] = dict(settings.to_client_connect_config())
        except (RuntimeError, OSError) as error:
            raise ValueError(f"cannot load Temporal's client configuration: {error}") from error
        if not settings.address:
            raise ValueError(f"the profile {profile!r} has no address")
        return cls(options.pop("target_host"), options)
