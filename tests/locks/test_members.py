"""Changing many members of a pool at once."""

import pytest
from temporalio.client import WorkflowHandle

from temporal_threads import LimitError, ResourcePool, thread
from temporal_threads.locks.protocol import REFUSED_MEMBERS_QUERY
from temporal_threads.locks.table.config import TableConfig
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
    assert f"It took {len(kept)} of these 10" in str(error.value)


@pytest.mark.tuning(max_table_bytes=40_000)
async def test_a_full_pool_still_grants(runner, pool):
    with pytest.raises(LimitError, match="it is full"):
        await pool.add_all(NAMES)
    async with pool.acquire(60) as first, pool.acquire(60) as second:
        assert {first.resource, second.resource} < set(await members(runner))


@pytest.mark.tuning(max_table_bytes=40_000)
async def test_a_request_that_a_full_pool_once_refused_stays_refused_on_replay(runner, monkeypatch):
    lock = Lock(runner, "pool")
    pool = ResourcePool(lock.namespace, "r", client=runner.client)
    with monkeypatch.context() as as_in_the_first_release:
        as_in_the_first_release.setattr(TableConfig, "spare_ticket_bytes", 0)
        with pytest.raises(LimitError, match="it is full"):
            await pool.add_all(NAMES)
        with pytest.raises(LimitError, match="0 requests are waiting, beside 0 holders"):
            await pool.acquire(60, labels={"notes": "n" * 500})
    async with runner.temporal.plugin.serve_locks(runner.client):
        assert not (await lock.state()).waiters


async def test_a_script_that_hosts_the_pool_stays_until_its_removal_is_made(runner):
    lock = Lock(runner, "pool")
    pool = ResourcePool(lock.namespace, "r", client=runner.client)
    await pool.add_all(NAMES)
    for name in NAMES[:3]:
        await pool.remove(name)
        last = (await lock.handle.fetch_history()).events[-1]
        assert last.HasField("workflow_task_completed_event_attributes")


@pytest.mark.parametrize(
    ("names", "error"), [("bot-1", TypeError), (["ok", 1], TypeError), (["ok", ""], ValueError)]
)
async def test_a_bad_list_changes_nothing(runner, pool, names, error):
    with pytest.raises(error):
        await pool.add_all(names)
    assert await Lock(runner, "pool").state() is None
