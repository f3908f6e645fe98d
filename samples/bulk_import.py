"""Import a shop's orders from a rate-limited API into SQLite, and deal with the rows that fail.

    temporal-threads run samples/bulk_import.py
    temporal-threads run samples/bulk_import.py '{"rows": 200000, "database": "large.sqlite"}'

The job is four fan-outs:

1. Download the API's pages, no faster than its limit allows.
2. Insert the rows in bulk. Those that fail go to a dead-letter table.
3. Run again over only the dead letters, with a fresh copy of each from the API.
4. Add up what has been imported.

To steer it, or to kill it and resume, keep `temporal-threads dev` running, and name the job:

    temporal-threads run samples/bulk_import.py '{"rows": 200000}' --id import --task-queue import
    temporal-threads fan-out pause import      # likewise status, resume and concurrency
    temporal-threads worker samples/bulk_import.py --task-queue import  # goes on after a kill -9

After a crash an item may run again, so every write here is harmless to repeat.
"""

import operator
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from temporal_threads import (
    FailedItem,
    Page,
    RateLimit,
    for_each,
    map_reduce,
    paged,
    per_batch,
    per_item,
)

with workflow.unsafe.imports_passed_through():
    import sqlite3
    import time

API_PAGE_SIZE = 200
API_CALLS_A_SECOND = 50


@dataclass
class Settings:
    rows: int = 20_000
    database: str = "bulk_import.sqlite"
    heartbeat_seconds: float = 10
    """How soon the death of a worker is noticed."""


@dataclass
class RawOrder:
    """An order as the API gives it."""

    id: int
    customer: str
    amount: str


@dataclass
class Order:
    id: int
    customer: str
    cents: int


@dataclass
class Total:
    orders: int
    cents: int

    def __add__(self, other: Self) -> "Total":
        return Total(self.orders + other.orders, self.cents + other.cents)


@dataclass
class Summary:
    total: Total
    failed_at_first: int
    dead_letters: int


@workflow.defn
class BulkImport:
    @workflow.run
    async def run(self, settings: Settings | None = None) -> Summary:
        settings = settings or Settings()
        await workflow.execute_activity(
            create_tables, settings, start_to_close_timeout=timedelta(minutes=1)
        )
        # Every fan-out and worker that names this limit shares it. A call may come a little after
        # its token, so the rate leaves some room below the API's own limit.
        api_limit = RateLimit("api", "shop", rate=0.8 * API_CALLS_A_SECOND, burst=2)

        await for_each(
            download_page,
            range(0, settings.rows, API_PAGE_SIZE),
            settings,
            rate=api_limit,
            concurrency=4,
            start_to_close_timeout=60,
            heartbeat_timeout=settings.heartbeat_seconds,
        )
        first_run = await for_each(
            insert_orders,
            paged(read_downloads, settings, total=settings.rows),
            settings,
            on_failed=save_dead_letters,
            # SQLite takes one writer at a time.
            concurrency=1,
            start_to_close_timeout=60,
            heartbeat_timeout=settings.heartbeat_seconds,
        )
        second_run = await for_each(
            import_again,
            paged(read_dead_letters, settings, total=first_run.failed),
            settings,
            on_failed=save_dead_letters,
            rate=api_limit,
            concurrency=4,
            start_to_close_timeout=60,
            heartbeat_timeout=settings.heartbeat_seconds,
        )
        total = await map_reduce(
            total_of,
            paged(read_orders, settings),
            initial=Total(0, 0),
            start_to_close_timeout=60,
            heartbeat_timeout=settings.heartbeat_seconds,
        )
        return Summary(total, first_run.failed, second_run.failed)


# The work of the four fan-outs.


@per_item
def download_page(offset: int, settings: Settings) -> None:
    """An answer of 429 raises, and the fan-out tries this page again with a new token."""
    rows = [vars(order) for order in ShopApi(settings).list_orders(offset)]
    with transaction(settings) as db:
        db.executemany("REPLACE INTO downloads VALUES (:id, :customer, :amount)", rows)


@per_batch
def insert_orders(batch: list[RawOrder], settings: Settings) -> list[ApplicationError | None]:
    """Insert the good rows in one transaction, and give an error in place of each bad one."""
    rows: list[dict[str, object]] = []
    outcomes: list[ApplicationError | None] = []
    for raw in batch:
        try:
            rows.append(vars(clean(raw)))
            outcomes.append(None)
        except ApplicationError as error:
            outcomes.append(error)
    with transaction(settings) as db:
        db.executemany("REPLACE INTO orders VALUES (:id, :customer, :cents)", rows)
    return outcomes


@per_item
def import_again(failed: RawOrder, settings: Settings) -> None:
    order = clean(ShopApi(settings).get_order(failed.id))
    with transaction(settings) as db:
        db.execute("REPLACE INTO orders VALUES (:id, :customer, :cents)", vars(order))
        db.execute("DELETE FROM dead_letters WHERE id = ?", (order.id,))


@per_item(combine=operator.add)
def total_of(order: Order) -> Total:
    return Total(1, order.cents)


@activity.defn
def save_dead_letters(failures: list[FailedItem[RawOrder]], settings: Settings) -> None:
    """This gets every item that has failed for good, and the fan-out's extra arguments."""
    rows = [vars(each.item) | {"error": str(each.error)} for each in failures]
    with transaction(settings) as db:
        db.executemany("REPLACE INTO dead_letters VALUES (:id, :customer, :amount, :error)", rows)


def clean(raw: RawOrder) -> Order:
    try:
        cents = round(float(raw.amount) * 100)
    except ValueError:
        # A benign error is not logged, as the dead-letter table is the record of it.
        raise ApplicationError(
            f"order {raw.id} has the amount {raw.amount!r}",
            non_retryable=True,
            category=ApplicationErrorCategory.BENIGN,
        ) from None
    return Order(raw.id, raw.customer.strip().lower(), cents)


# The loaders. Their cursor is the last ID, which stays right while rows are added and deleted.


@activity.defn
def read_downloads(after: int | None, limit: int, settings: Settings) -> Page[RawOrder, int]:
    rows, cursor = read_page("id, customer, amount FROM downloads", after, limit, settings)
    return Page([RawOrder(*row) for row in rows], cursor)


@activity.defn
def read_dead_letters(after: int | None, limit: int, settings: Settings) -> Page[RawOrder, int]:
    rows, cursor = read_page("id, customer, amount FROM dead_letters", after, limit, settings)
    return Page([RawOrder(*row) for row in rows], cursor)


@activity.defn
def read_orders(after: int | None, limit: int, settings: Settings) -> Page[Order, int]:
    rows, cursor = read_page("id, customer, cents FROM orders", after, limit, settings)
    return Page([Order(*row) for row in rows], cursor)


def read_page(
    columns: str, after: int | None, limit: int, settings: Settings
) -> tuple[list[sqlite3.Row], int | None]:
    with transaction(settings) as db:
        query = f"SELECT {columns} WHERE id > ? ORDER BY id LIMIT ?"
        rows = db.execute(query, (after or 0, limit)).fetchall()
    return rows, rows[-1]["id"] if len(rows) == limit else None


# The database.


@activity.defn
def create_tables(settings: Settings) -> None:
    tables = {
        "downloads": "id INTEGER PRIMARY KEY, customer TEXT, amount TEXT",
        "orders": "id INTEGER PRIMARY KEY, customer TEXT, cents INTEGER",
        "dead_letters": "id INTEGER PRIMARY KEY, customer TEXT, amount TEXT, error TEXT",
        "api_calls": "at REAL, status INTEGER",
    }
    with transaction(settings) as db:
        db.execute("PRAGMA journal_mode = WAL")
        for name, columns in tables.items():
            db.execute(f"DROP TABLE IF EXISTS {name}")
            db.execute(f"CREATE TABLE {name} ({columns})")


@contextmanager
def transaction(settings: Settings) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(settings.database, timeout=30)) as db, db:
        db.row_factory = sqlite3.Row
        yield db


class ShopApi:
    """A stand-in for a shop's HTTP API, which refuses calls over its limit with a 429.

    It logs its calls in the table `api_calls`, so that the limit holds across worker processes.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def list_orders(self, offset: int) -> list[RawOrder]:
        """Give a page of orders. One order in 500 has no amount in this listing."""
        self._admit()
        ids = range(offset + 1, min(offset + API_PAGE_SIZE, self._settings.rows) + 1)
        return [self._order(each, has_amount=each % 500 != 0) for each in ids]

    def get_order(self, order_id: int) -> RawOrder:
        """Give one order. One in 5,000 has no amount here either."""
        self._admit()
        return self._order(order_id, has_amount=order_id % 5000 != 0)

    def _order(self, order_id: int, *, has_amount: bool) -> RawOrder:
        amount = f"{order_id % 300}.25" if has_amount else "n/a"
        return RawOrder(order_id, f" Customer {order_id % 1000}", amount)

    def _admit(self) -> None:
        with transaction(self._settings) as db:
            db.execute("BEGIN IMMEDIATE")
            now = time.time()
            query = "SELECT count(*) FROM api_calls WHERE at > ? AND status = 200"
            [(recent,)] = db.execute(query, (now - 1,))
            status = 200 if recent < API_CALLS_A_SECOND else 429
            db.execute("INSERT INTO api_calls VALUES (?, ?)", (now, status))
        if status == 429:
            raise ApplicationError("429 Too Many Requests")
