"""Changing many members of a pool at once."""

import pytest
from temporalio.client import WorkflowHandle

from temporal_threads import LimitError, ResourcePool, thread
from temporal_threads.locks.protocol import REFUSED_MEMBERS_QUERY
from tests.locks.support import Lock
from tests.support import own_name

NAMES = [f"bot-{number}" for number in range(130)]


@thread
async def adds(names: list[str]) -> None:
    await ResourcePool(own_name(), "r").add_all(names, labels={"os": "mac"})


@pytest.fixture
async def pool(runner, mutex):
    return ResourcePool(mutex.namespace, "r", client=runner.client)


async def members(runner):
    state = await Lock(runner, "pool").state()
    return {member.name: dict(member.labels) for member in state.members}


@pytest.mark.parametrize(("place", "names"), [("script", NAMES), ("workflow", NAMES[:30])])
async def test_adding_never_reads_the_whole_table(runner, pool, monkeypatch, place, names):
    asked, query = [], WorkflowHandle.query

    async def noted(self, name, *args, **options):
        asked.append(name)
        return await query(self, name, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(WorkflowHandle, "query", noted)
        if place == "script":
            await pool.add_all(names, labels={"os": "mac"})
        else:
            await runner.run(adds, names)
    assert set(asked) == {REFUSED_MEMBERS_QUERY}
    assert await members(runner) == {name: {"os": "mac"} for name in names}
    await pool.remove_all(set(names[1:]))
    assert list(await members(runner)) == names[:1]


@pytest.mark.tuning(max_table_bytes=2_000)
async def test_a_full_pool_names_the_first_member_that_it_refused(runner, pool):
    with pytest.raises(LimitError) as error:
        await pool.add_all(NAMES[:10])
    kept = list(await members(runner))
    assert kept == NAMES[: len(kept)] != []
    assert f"cannot take {NAMES[len(kept)]!r}: it is full" in str(error.value)


@pytest.mark.parametrize(
    ("names", "error"), [("bot-1", TypeError), (["ok", 1], TypeError), (["ok", ""], ValueError)]
)
async def test_a_bad_list_changes_nothing(runner, pool, names, error):
    with pytest.raises(error):
        await pool.add_all(names)
    assert await Lock(runner, "pool").state() is None
