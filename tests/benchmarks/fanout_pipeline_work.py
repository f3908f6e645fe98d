"""The activities of fanout_pipelines.py, which keep what they measure in their worker's process."""

import asyncio
import logging
import operator
import os
import sqlite3
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from temporalio import activity
from temporalio.client import Client

from temporal_threads import Page, ThreadsPlugin, per_batch, per_item
from tests.benchmarks.fanout_baselines import serve_until_stdin_closes
from tests.benchmarks.fanout_rows import Row, make_rows

SLOW_ID = 2_000
INSERT = "INSERT OR REPLACE INTO rows VALUES (?, ?, ?)"

ends: dict[int, float] = {}
database: sqlite3.Connection
# SQLite has one writer at a time, and waiting for a lock is much quicker than its own retries.
writing = threading.Lock()


@activity.defn
async def load_rows(cursor: int | None, limit: int, count: int) -> Page[Row, int]:
    first = cursor or 0
    end = min(first + limit, count)
    return Page(make_rows(Row, range(first, end)), end if end < count else None)


@per_item(combine=operator.add)
async def square(n: int) -> int:
    return n * n


@per_item
async def note_end(row: Row, slow_seconds: float) -> None:
    if row.id == SLOW_ID:
        await asyncio.sleep(slow_seconds)
    ends[row.id] = time.time()


@activity.defn
async def take_stops() -> dict:
    """Say when the slow item ended, and how the others flowed."""
    slow_end = ends.pop(SLOW_ID)
    times = sorted(ends.values())
    ends.clear()
    return {
        "slow_end": slow_end,
        "seconds": times[-1] - times[0],
        "longest_stop": max(later - earlier for earlier, later in pairwise(times)),
    }


@per_item
async def fail_once(row: Row, tenths: int) -> None:
    if row.id % 10 < tenths and activity.info().attempt == 1:
        raise ConnectionError("try again")


@activity.defn
def make_table(synchronous: str) -> None:
    database.executescript(
        f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {synchronous}; DROP TABLE IF EXISTS rows;"
        "CREATE TABLE rows (id INTEGER PRIMARY KEY, name TEXT, price REAL)"
    )


@per_item
def insert_one(row: Row) -> None:
    with writing, database:
        database.execute(INSERT, (row.id, row.name, row.price))


@per_batch
def insert_many(rows: list[Row]) -> None:
    with writing, database:
        database.executemany(INSERT, [(row.id, row.name, row.price) for row in rows])


@activity.defn
def count_rows() -> int:
    return database.execute("SELECT count(*) FROM rows").fetchone()[0]


async def serve(address, task_queue, workflows, activities):
    global database
    # Each failed item is logged with its traceback, as it would be in production.
    logging.basicConfig(filename=os.devnull)
    client = await Client.connect(address, plugins=[ThreadsPlugin(host_locks=False)])
    activities = [*activities, load_rows, take_stops, make_table, count_rows]
    activities += [fn.activity for fn in (square, note_end, fail_once, insert_one, insert_many)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(100) as threads:
        database = sqlite3.connect(f"{folder}/rows.db", check_same_thread=False)
        await serve_until_stdin_closes(
            client, task_queue, workflows, activities, activity_executor=threads
        )
