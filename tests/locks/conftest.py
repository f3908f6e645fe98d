import pytest

from tests.locks.support import KINDS, Lock


@pytest.fixture(params=KINDS)
async def lock(runner, request):
    """Each kind of lock in turn."""
    async with runner.temporal.plugin.serve_locks(runner.client):
        yield await Lock(runner, request.param).prepare()


@pytest.fixture
async def mutex(runner):
    async with runner.temporal.plugin.serve_locks(runner.client):
        yield Lock(runner)
