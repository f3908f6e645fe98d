import os
import sys

import pytest

from tests.support import Lab

# The sandbox imports a test module for every run. Compiling it each time triples the suite's cost.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture
async def lab(temporal):
    return Lab(temporal)


@pytest.fixture(params=["cached", "uncached"])
async def core(temporal, request):
    """A lab that runs the test twice, the second time replaying before every workflow task."""
    return Lab(temporal, cache=request.param == "cached")


@pytest.fixture(params=["task", "child"])
def placement(request):
    return request.param
