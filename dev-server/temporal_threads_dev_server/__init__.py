"""Start and stop Temporal's real development server, and its time-skipping test server."""

from temporal_threads_dev_server.errors import (
    DatabaseInUseError,
    DevServerError,
    PortInUseError,
    ProgramNotFoundError,
)
from temporal_threads_dev_server.program import find_program, find_time_skipping_program
from temporal_threads_dev_server.server import DevServer
from temporal_threads_dev_server.settings import TUNED
from temporal_threads_dev_server.time_skipping import TimeSkippingServer

__all__ = [
    "TUNED",
    "DatabaseInUseError",
    "DevServer",
    "DevServerError",
    "PortInUseError",
    "ProgramNotFoundError",
    "TimeSkippingServer",
    "find_program",
    "find_time_skipping_program",
]
