"""Fixtures that give a test a lock, and serve locks while it runs."""

import pytest

from tests.locks.calls import calls  # noqa: F401
from tests.locks.lab import lab  # noqa: F401
from tests.locks.support import KINDS, Lock


@pytest.fixture(params=KINDS)
async def lock(runner, request):
    """Each kind of lock in turn."""
    async with runner.temporal.plugin.serve_locks(runner.client):
        yield await Lock(runner, request.param).prepare()


@pytest.fixture
async def mutex(runner):
    """A mutex, for behaviour that does not depend on the kind of lock."""
    async with runner.temporal.plugin.serve_locks(runner.client):
        yield Lock(runner)
