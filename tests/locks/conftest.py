import pytest

from tests.locks.support import KINDS, Lock


@pytest.fixture(params=KINDS)
async def lock(lab, request):
    """Each kind of lock in turn."""
    async with lab.temporal.plugin.serve_locks(lab.client):
        yield await Lock(lab, request.param).prepare()


@pytest.fixture
async def mutex(lab):
    async with lab.temporal.plugin.serve_locks(lab.client):
        yield Lock(lab)
