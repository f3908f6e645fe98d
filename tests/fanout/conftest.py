import pytest

from tests.fanout import support
from tests.fanout.scaled import low_limits_runner, low_limits_server, scalable_runner  # noqa: F401


@pytest.fixture(autouse=True)
def calls():
    """The items that the test's functions have been called with, in order."""
    support.CALLS.clear()
    return support.CALLS
