"""A mark that runs a test of the shared lock suite for more than the three kinds."""

import pytest

from tests.locks.support import KINDS


def also_for(*variants):
    """Give the ``lock`` fixture each kind in turn, and then each of these variants."""
    return pytest.mark.parametrize("lock", [*KINDS, *variants], indirect=True)
