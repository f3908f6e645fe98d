"""The asyncio tasks of a workflow, beyond what temporalio documents."""

import asyncio
from collections.abc import Callable
from typing import Any


def on_task_created(loop: Any, callback: Callable[[asyncio.Task[Any]], None]) -> None:
    """Have ``callback`` called with each new task of a workflow, in the code that creates it.

    A workflow's loop takes no task factory, but ``gather``, ``wait_for``, ``TaskGroup`` and
    ``asyncio.create_task`` all look its ``create_task`` up anew.
    """
    inner = loop.create_task

    def create_task(*args: Any, **options: Any) -> Any:
        task = inner(*args, **options)
        callback(task)
        return task

    loop.create_task = create_task
