"""The release leaves work half done in a dev server's file, and today's code finishes it."""

import asyncio

import pytest

from temporal_threads import fan_out_progress
from tests.upgrade.contest import Contest, result_of, until
from tests.upgrade.programs import (
    CAPACITY,
    ITEMS,
    ITEMS_FOR_RELEASE,
    MEMBERS,
    RELEASE,
    TODAY,
    Counting,
    Inbox,
    Squares,
)

QUEUE = "upgrade"


@pytest.mark.starts_server
async def test_todays_code_finishes_what_the_release_began(release, today, tmp_path):
    arguments = [f"--db-file={tmp_path / 'server.db'}", f"--task-queue={QUEUE}", "--host-locks"]
    async with release.worker(*arguments) as client:
        contests = [Contest(client, kind, tmp_path) for kind in CAPACITY]
        await asyncio.gather(begin_threads(client), begin_inbox(client), begin_fan_out(client))
        tables = await asyncio.gather(*map(begin_lock, contests))
    async with today.worker(*arguments) as client:
        for contest in contests:
            contest.client = client
        await asyncio.gather(
            finish_threads(client),
            finish_inbox(client),
            finish_fan_out(client),
            *map(finish_lock, contests, tables),
        )


async def begin_threads(client):
    handle = await client.start_workflow(Counting.run, id="threads", task_queue=QUEUE)

    async def paused():
        return await handle.query(Counting.total) == 3

    await until("both threads have added to the total", paused)


async def finish_threads(client):
    await client.get_workflow_handle("threads").signal("resume", "now")
    assert await result_of(client, "threads") == [303, [[RELEASE, TODAY], [RELEASE, TODAY]]]


async def begin_inbox(client):
    handle = await client.start_workflow(Inbox.run, args=[4, []], id="inbox", task_queue=QUEUE)
    for order in "abc":
        await handle.signal("order", order)
    await handle.signal("next", "now")

    async def continued():
        return await handle.query(Inbox.orders) == ["a"]

    await until("the inbox has carried two orders to its second run", continued)


async def finish_inbox(client):
    handle = client.get_workflow_handle("inbox")
    await handle.signal("order", "d")
    for _ in range(3):
        await handle.signal("next", "now")
    assert await result_of(client, "inbox") == ["a", "b", "c", "d"]


async def begin_fan_out(client):
    await client.start_workflow(Squares.run, id="fan-out", task_queue=QUEUE)

    async def half_done():
        progress = await fan_out_progress(client, "fan-out")
        return [each.succeeded for each in progress] == [ITEMS_FOR_RELEASE]

    await until("the release has done its share of the items", half_done)


async def finish_fan_out(client):
    expected = [[n * n, RELEASE if n < ITEMS_FOR_RELEASE else TODAY] for n in range(ITEMS)]
    assert await result_of(client, "fan-out") == expected


async def begin_lock(contest):
    """Fill the lock, and queue one caller before its rollover and one after.

    Returns its holders and waiters.
    """
    await contest.prepare(QUEUE)
    for number in range(contest.capacity + 1):
        await contest.join(QUEUE, in_child=number == 0)
    await contest.roll_over()
    await contest.join(QUEUE, in_child=True)
    holders, waiters = await contest.holders_and_waiters()
    assert (holders, len(waiters)) == (contest.entered(), 2)
    return holders, waiters


async def finish_lock(contest, table):
    assert await contest.holders_and_waiters() == table
    await contest.join(QUEUE)
    await contest.finish()
    entries = contest.entries("enter")
    assert [entry.version for entry in entries] == [RELEASE] * contest.capacity + [TODAY] * 3
    assert {entry.version for entry in contest.entries("leave")} == {TODAY}
    assert {entry.resource for entry in entries} == set(MEMBERS if contest.kind == "pool" else "r")
    assert await contest.hosts() == {RELEASE, TODAY}
