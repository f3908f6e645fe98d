"""How a worker stops polling."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any

from temporalio.worker import Worker


class WorkerPolls:
    """A worker's polls, and the completions of its workflow tasks.

    However a worker is stopped, it cancels its polls through its bridge's ``initiate_shutdown``,
    and then goes on until the tasks that it has begun are complete.
    """

    def __init__(self, worker: Worker) -> None:
        # No promise rests on this, so a temporalio without it is left to stop in its own way.
        self._bridge: Any = getattr(worker, "_bridge_worker", SimpleNamespace())

    def instead_of_cancelling(self, stop: Callable[[], object]) -> None:
        """Have a shutdown call ``stop``, which must see to it that ``cancel`` is called."""
        self._bridge.initiate_shutdown = stop

    def cancel(self) -> None:
        """Cancel the polls."""
        vars(self._bridge).pop("initiate_shutdown", None)
        self._bridge.initiate_shutdown()

    def before_each_completion(self, wait: Callable[[], Awaitable[object]]) -> None:
        """Await ``wait()`` whenever a workflow's code has run, before the server is told of it."""
        complete = self._bridge.complete_workflow_activation

        async def complete_later(completion: object) -> None:
            await wait()
            await complete(completion)

        self._bridge.complete_workflow_activation = complete_later


def free_task_queue(worker: Worker) -> None:
    """Let another worker on the same connection have the task queue of one whose run has ended.

    A worker that fails before it polls is never shut down, and keeps its task queue till collected.
    """
    if getattr(getattr(worker, "_bridge_worker", None), "_ref", None) is not None:
        WorkerPolls(worker).cancel()
