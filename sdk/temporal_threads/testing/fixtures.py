"""The pytest plugin's fixtures, for a project that names this module in ``pytest_plugins``."""

from temporal_threads_pytest import (
    temporal,
    temporal_client,
    temporal_options,
    temporal_own_server,
    temporal_server,
    temporal_worker,
)

__all__ = [
    "temporal",
    "temporal_client",
    "temporal_options",
    "temporal_own_server",
    "temporal_server",
    "temporal_worker",
]
