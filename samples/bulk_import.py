"""Move a million generated rows from one SQLite table to another, and report the bad ones.

    temporal-threads run samples/bulk_import.py
    temporal-threads run samples/bulk_import.py '{"rows": 20000, "database": "small.sqlite"}'

To kill it and resume, keep `temporal-threads dev` running, and name the task queue:

    temporal-threads run samples/bulk_import.py --task-queue import     # kill -9 it half-way
    temporal-threads worker samples/bulk_import.py --task-queue import  # goes on from there
"""

from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import Page, for_each, paged, per_item

with workflow.unsafe.imports_passed_through():
    import sqlite3
    import threading


@dataclass
class Settings:
    rows: int = 1_000_000
    database: str = "bulk_import.sqlite"
    heartbeat_seconds: float = 10
    """How soon the death of a worker is noticed."""


@dataclass
class Summary:
    imported: int
    rejected: list[str]


def connect(database: str) -> sqlite3.Connection:
    connection = sqlite3.connect(database, timeout=30, isolation_level=None)
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = NORMAL")
    return connection


@cache
def connection_of(thread_id: int, database: str) -> sqlite3.Connection:
    return connect(database)


@activity.defn
def generate_orders(settings: Settings) -> None:
    """Every fifth of the way, an order has an amount that is no number."""
    with closing(connect(settings.database)) as db:
        db.executescript("""
            DROP TABLE IF EXISTS raw_orders;
            DROP TABLE IF EXISTS orders;
            CREATE TABLE raw_orders (id INTEGER PRIMARY KEY, customer TEXT, amount TEXT);
            CREATE TABLE orders (id INTEGER PRIMARY KEY, customer TEXT, cents INTEGER);
        """)
        db.execute(
            """
            WITH RECURSIVE ids(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids LIMIT :rows)
            INSERT INTO raw_orders
            SELECT id, ' Customer ' || (id % 1000),
                   CASE id % :gap WHEN 0 THEN 'n/a' ELSE (id % 500) || '.25' END
            FROM ids
            """,
            {"rows": settings.rows, "gap": max(settings.rows // 5, 1)},
        )


@activity.defn
def load_order_ids(after: int | None, limit: int, database: str) -> Page[int, int]:
    """Pages hold keys, not rows: what stays out of the history need not be converted or kept."""
    with closing(connect(database)) as db:
        query = "SELECT id FROM raw_orders WHERE id > ? ORDER BY id LIMIT ?"
        ids = [order_id for (order_id,) in db.execute(query, (after or 0, limit))]
    return Page(ids, ids[-1] if len(ids) == limit else None)


@per_item
def import_order(order_id: int, database: str) -> None:
    db = connection_of(threading.get_ident(), database)
    query = "SELECT customer, amount FROM raw_orders WHERE id = ?"
    [(customer, amount)] = db.execute(query, (order_id,))
    try:
        cents = round(float(amount) * 100)
    except ValueError:
        message = f"order {order_id} has the amount {amount!r}"
        raise ApplicationError(message, non_retryable=True) from None
    # After a worker's crash an item may run again, so a second write has to be harmless.
    row = (order_id, customer.strip().lower(), cents)
    db.execute("INSERT OR REPLACE INTO orders VALUES (?, ?, ?)", row)


@workflow.defn
class BulkImport:
    @workflow.run
    async def run(self, settings: Settings | None = None) -> Summary:
        settings = settings or Settings()
        await workflow.execute_activity(
            generate_orders, settings, start_to_close_timeout=timedelta(minutes=1)
        )
        report = await for_each(
            import_order,
            paged(load_order_ids, settings.database, total=settings.rows),
            settings.database,
            # SQLite takes one writer at a time.
            concurrency=1,
            tolerated_failures=10,
            start_to_close_timeout=60,
            heartbeat_timeout=settings.heartbeat_seconds,
        )
        return Summary(report.succeeded, [str(failure.error) for failure in report.failures])
