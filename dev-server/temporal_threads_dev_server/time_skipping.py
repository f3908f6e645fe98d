"""Starting and stopping Temporal's time-skipping test server."""

from datetime import timedelta
from typing import Self

from temporalio.testing import WorkflowEnvironment

from temporal_threads_dev_server.errors import DevServerError
from temporal_threads_dev_server.program import find_time_skipping_program

_START_TIMEOUT = timedelta(seconds=60)


class TimeSkippingServer:
    """Temporal's time-skipping test server, as a child process with its data in memory.

    Use it as an async context manager, or call ``start`` and ``stop``. Its clock runs in real
    time until a client lets it skip, as ``Harness.connect(server.address, time_skipping=True)``
    does.

    It is a separate implementation of Temporal, and differs from a real server in these ways:

    - A cached workflow never moves to another worker, so give ``max_cached_workflows=0`` to a
      worker that the test replaces. A process hosts its locks until they close, and no other
      process can take them over.
    - A workflow gets stuck if it cancels an activity or a timer just as that ends, or cancels a
      child workflow twice. The harness's ``skip`` and ``result`` then raise. A fan-out avoids
      this by waiting for a lull before it cancels its activities.
    - During the workflow task that continues as new, a query corrupts the run, and a signal can
      be lost. Send them after a ``skip``, which leaves no task open; ``skip(0)`` will do.
      Operators' commands wait for a lull by themselves.
    - A cancel on its way to a child workflow does not hold the clock, so the child may see its
      next timer fire first.
    - A parent is not told that its child was terminated, and so waits for ever. No parent close
      policy is applied, so a child runs on after its parent.
    - Continue-as-new drops your memo and search attributes. Carried variables, leases and
      signals travel in a header instead, which bypasses your codec.
    - There are no resets or list queries, so ``temporal-threads lock list`` fails. Every workflow
      times out after ten years.
    - A lock notices a terminated holder late, by up to half of the time that the wait has lasted.
    """

    def __init__(self) -> None:
        self._environment: WorkflowEnvironment | None = None

    @property
    def address(self) -> str:
        """The address to pass to ``Client.connect``, once the server has started."""
        if self._environment is None:
            raise RuntimeError("the time-skipping server is not started")
        return self._environment.client.service_client.config.target_host

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Return once the server answers. If there is no program, temporalio downloads it.

        Raises:
            DevServerError: It did not start. The message names the cause.
        """
        if self._environment is not None:
            raise RuntimeError(f"the time-skipping server at {self.address} is already started")
        program = find_time_skipping_program()
        try:
            self._environment = await WorkflowEnvironment.start_time_skipping(
                test_server_existing_path=None if program is None else str(program),
                test_server_startup_timeout=_START_TIMEOUT,
            )
        except RuntimeError as error:
            raise DevServerError(
                f"cannot start {program or 'or download the time-skipping server'} "
                f"({' '.join(str(error).split())}): set TEMPORAL_TEST_SERVER to the path of "
                "Temporal's temporal-test-server"
            ) from error

    async def stop(self) -> None:
        """Stop the server. Does nothing if it is not running."""
        environment, self._environment = self._environment, None
        if environment is not None:
            await environment.shutdown()
