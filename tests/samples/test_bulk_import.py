import asyncio
import os
import sqlite3
import sys
from asyncio.subprocess import DEVNULL
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from samples import bulk_import
from samples.bulk_import import BulkImport, Settings, Summary
from tests.support import until

ROWS = 10_000
BAD = range(2000, ROWS + 1, 2000)


async def test_it_is_killed_and_resumes(temporal, temporal_server, tmp_path):
    database = tmp_path / "orders.sqlite"
    env = {name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")}
    process = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("temporal-threads"),
        *("worker", bulk_import.__file__, "--address", temporal_server.address),
        *("--task-queue", temporal.task_queue),
        env=env | {"TEMPORAL_CONFIG_FILE": str(tmp_path / "none.toml")},
        stderr=DEVNULL,
    )

    def imported():
        with closing(sqlite3.connect(database, timeout=30)) as db:
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'orders'").fetchall():
                return []
            return db.execute("SELECT * FROM orders").fetchall()

    async def under_way():
        return database.exists() and len(imported()) > 10

    try:
        settings = Settings(ROWS, str(database), heartbeat_seconds=3)
        handle = await temporal.start(BulkImport.run, settings, task_timeout=timedelta(seconds=3))
        await until(under_way)
    finally:
        process.kill()
        await process.wait()
    assert len(imported()) < ROWS - len(BAD)

    activities = [bulk_import.load_order_ids, bulk_import.import_order.activity]
    with ThreadPoolExecutor(100) as pool:
        async with temporal.worker([BulkImport], activities, activity_executor=pool):
            summary = await temporal.result(handle)
    assert summary == Summary(ROWS - 5, [f"order {n} has the amount 'n/a'" for n in BAD])
    assert imported() == [
        (n, f"customer {n % 1000}", n % 500 * 100 + 25) for n in range(1, ROWS + 1) if n not in BAD
    ]
