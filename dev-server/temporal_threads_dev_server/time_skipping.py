"""Starting and stopping Temporal's time-skipping test server."""

from datetime import timedelta
from typing import Self

from temporalio.testing import WorkflowEnvironment

from temporal_threads_dev_server.errors import DevServerError
from temporal_threads_dev_server.program import find_time_skipping_program

_START_TIMEOUT = timedelta(seconds=60)


class TimeSkippingServer:
    """Temporal's time-skipping test server, as a child process with its data in memory.

    Use it as an async context manager, or call :meth:`start` and :meth:`stop`. Its clock runs in
    real time until a client lets it skip.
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
