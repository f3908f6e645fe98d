"""Running the worker of the ``run`` and ``worker`` commands."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads.cli import output
from temporal_threads.cli.definitions import Definitions
from temporal_threads.cli.errors import CommandError, local_error

# By default temporalio has 100 slots for activities and 100 for local activities. The executor
# starts its threads only as they are needed.
_ACTIVITY_THREADS = 200
_QUIET_SHUTDOWN_SECONDS = 3


@contextlib.asynccontextmanager
async def serving(client: Client, definitions: Definitions, task_queue: str) -> AsyncIterator[None]:
    """Serve ``definitions`` during the block. Leaving it cancels activities and waits for them."""
    with (
        ThreadPoolExecutor(_ACTIVITY_THREADS, thread_name_prefix="activity") as executor,
        contextlib.ExitStack() as after_shutdown,
    ):
        try:
            worker = Worker(
                client,
                task_queue=task_queue,
                workflows=definitions.workflows,
                activities=definitions.activities,
                activity_executor=executor,
            )
        except (RuntimeError, TypeError, ValueError) as error:
            if error.__cause__ is not None:
                raise local_error(str(error), error.__cause__) from error
            raise CommandError(f"cannot start the worker: {error}") from error
        async with worker:
            try:
                yield
            finally:
                reminder = asyncio.get_running_loop().call_later(
                    _QUIET_SHUTDOWN_SECONDS,
                    output.note,
                    "Waiting for running activities to stop. Repeat Ctrl-C to quit at once.",
                )
                after_shutdown.callback(reminder.cancel)
