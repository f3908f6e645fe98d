"""The fixture that puts the time-skipping server in the place of the usual one."""

import pytest

from temporal_threads.testing.server import running
from temporal_threads_dev_server import TimeSkippingServer


@pytest.fixture(scope="session")
def temporal_server():
    with running(TimeSkippingServer()) as server:
        yield server
