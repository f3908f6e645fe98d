"""Start and stop Temporal's real development server."""

from temporal_threads_dev_server.errors import (
    DatabaseInUseError,
    DevServerError,
    PortInUseError,
    ProgramNotFoundError,
)
from temporal_threads_dev_server.program import find_program
from temporal_threads_dev_server.server import DevServer
from temporal_threads_dev_server.settings import TUNED

__all__ = [
    "TUNED",
    "DatabaseInUseError",
    "DevServer",
    "DevServerError",
    "PortInUseError",
    "ProgramNotFoundError",
    "find_program",
]
