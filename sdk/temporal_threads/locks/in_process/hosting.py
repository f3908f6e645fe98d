"""Finding a client's plugin, and serving the lock task queue as that plugin says.

A script that takes a lock may be the only process that can run the lock's workflow, so it serves
the lock task queue itself, even if its client has no plugin. ``ThreadsPlugin`` is built from this
package and cannot be imported here. It registers itself instead, when ``temporal_threads`` is
imported.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Protocol

from temporalio.client import Client

from temporal_threads.runtime.tuning import Tuning


class LockPlugin(Protocol):
    """The part of ``ThreadsPlugin`` that lock code needs outside a workflow."""

    lock_task_queue: str
    host_locks: bool
    tuning: Tuning

    def serve_locks(self, client: Client, *, briefly: bool) -> AbstractAsyncContextManager[None]:
        """Serve the lock task queue during an ``async with``."""


_plugin_class: type[LockPlugin] | None = None


def register_plugin_class(plugin_class: type[LockPlugin]) -> None:
    """Name the class that ``plugin_of`` looks for. It must need no constructor arguments."""
    global _plugin_class
    _plugin_class = plugin_class


def plugin_of(client: Client) -> LockPlugin:
    """Return the client's ``ThreadsPlugin``, or one with default settings if it has none."""
    assert _plugin_class is not None, "importing temporal_threads registers the plugin class"
    for plugin in client.config()["plugins"]:
        if isinstance(plugin, _plugin_class):
            return plugin
    return _plugin_class()


@asynccontextmanager
async def serving_locks(client: Client) -> AsyncIterator[str]:
    """Serve the lock task queue, unless the plugin has ``host_locks`` off, and yield its name."""
    plugin = plugin_of(client)
    async with AsyncExitStack() as stack:
        if plugin.host_locks:
            await stack.enter_async_context(plugin.serve_locks(client, briefly=True))
        yield plugin.lock_task_queue
