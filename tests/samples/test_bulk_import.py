import asyncio
import os
import sqlite3
import sys
from asyncio.subprocess import DEVNULL
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from temporalio.exceptions import ApplicationError

from samples import bulk_import
from samples.bulk_import import BulkImport, Settings, ShopApi, Summary, Total
from temporal_threads.cli.definitions import find_definitions
from tests.support import until

# This is more pages than the API allows in a second, and the last page is not full.
ROWS = 15_100
BAD_AT_FIRST = range(500, ROWS + 1, 500)
BAD = range(5000, ROWS + 1, 5000)


def select(database, query):
    with closing(sqlite3.connect(database, timeout=30)) as db:
        return db.execute(query).fetchall()


@pytest.mark.slow
async def test_it_is_killed_and_resumes(temporal, temporal_server, tmp_path):
    database = tmp_path / "orders.sqlite"
    env = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}
    process = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("temporal-threads"),
        *("worker", bulk_import.__file__, "--address", temporal_server.address),
        *("--task-queue", temporal.task_queue),
        *("--lock-task-queue", temporal.plugin.lock_task_queue),
        env=env | {"TEMPORAL_CONFIG_FILE": str(tmp_path / "none.toml")},
        stderr=DEVNULL,
    )

    async def inserting():
        has_tables = database.exists() and len(select(database, "SELECT 1 FROM sqlite_master")) == 4
        return has_tables and select(database, "SELECT 1 FROM orders LIMIT 1")

    try:
        settings = Settings(ROWS, str(database), heartbeat_seconds=3)
        handle = await temporal.start(BulkImport.run, settings, task_timeout=timedelta(seconds=3))
        await until(inserting)
    finally:
        process.kill()
        await process.wait()
    assert len(select(database, "SELECT id FROM orders")) < ROWS - len(BAD)

    activities = find_definitions([bulk_import]).activities
    with ThreadPoolExecutor(100) as pool:
        async with temporal.worker([BulkImport], activities, activity_executor=pool):
            summary = await temporal.result(handle)

    orders = [
        (n, f"customer {n % 1000}", n % 300 * 100 + 25) for n in range(1, ROWS + 1) if n not in BAD
    ]
    assert select(database, "SELECT * FROM orders") == orders
    total = Total(len(orders), sum(cents for _, _, cents in orders))
    assert summary == Summary(total, failed_at_first=len(BAD_AT_FIRST), dead_letters=len(BAD))
    assert select(database, "SELECT id, error FROM dead_letters") == [
        (n, f"order {n} has the amount 'n/a'") for n in BAD
    ]
    statuses = [status for (status,) in select(database, "SELECT status FROM api_calls")]
    assert set(statuses) == {200}
    # The second run has asked for the failed rows alone. The kill may have repeated a few calls.
    needed = len(range(0, ROWS, bulk_import.API_PAGE_SIZE)) + len(BAD_AT_FIRST)
    assert needed <= len(statuses) < needed + len(BAD_AT_FIRST)


def test_the_api_refuses_calls_over_its_limit(tmp_path, monkeypatch):
    settings = Settings(database=str(tmp_path / "orders.sqlite"))
    bulk_import.create_tables(settings)
    monkeypatch.setattr(bulk_import.time, "time", lambda: 100.0)
    for _ in range(bulk_import.API_CALLS_A_SECOND):
        ShopApi(settings).get_order(1)
    with pytest.raises(ApplicationError, match="429"):
        ShopApi(settings).list_orders(0)
    monkeypatch.setattr(bulk_import.time, "time", lambda: 101.0)
    assert ShopApi(settings).get_order(1).amount == "1.25"
