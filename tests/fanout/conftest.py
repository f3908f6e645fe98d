import pytest

from tests.fanout import support
from tests.fanout.scaled import sized, small, small_server  # noqa: F401


@pytest.fixture(autouse=True)
def calls():
    """What the test's items have been called with, in order."""
    support.CALLS.clear()
    return support.CALLS
