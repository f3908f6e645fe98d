"""Three threads import one customer list into SQLite, each taking its own lines.

temporal-threads run samples/sharded_import.py
temporal-threads run samples/sharded_import.py '{"source": "mine.csv", "nb_threads": 8}'

The list is UTF-8 CSV with the columns id, name and email. Running it again changes nothing.
"""

import csv
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import Shard, run_sharded

COLUMNS = ["id", "name", "email"]


@dataclass(frozen=True)
class Job:
    source: str | None = None
    """By default, the customers.csv beside this file."""
    database: str = "customers.sqlite3"
    nb_threads: int = 3


def customers(job: Job) -> Iterator[list[str]]:
    """Every shard reads the whole list, so each refuses a bad one before it commits."""
    path = Path(job.source or Path(__file__).with_name("customers.csv"))
    seen: set[str] = set()
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, strict=True)
            rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
            header = [cell.lower() for cell in next(rows, [])]
            if not set(COLUMNS) <= set(header):
                raise ValueError(f"its first line must name the columns {','.join(COLUMNS)}")
            for cells in rows:
                row = [cells[header.index(c)] for c in COLUMNS] if len(cells) == len(header) else []
                if not row or not row[0].isdecimal() or row[0] in seen:
                    raise ValueError(
                        f"line {reader.line_num} needs a new numeric id and {len(header)} cells"
                    )
                seen.add(row[0])
                yield row
    except (OSError, ValueError, csv.Error) as error:
        raise ApplicationError(f"cannot import {path}: {error}", non_retryable=True) from None


@activity.defn
def import_lines(shard: Shard, job: Job) -> int:
    mine = [(*row, shard.num_thread) for row in shard.take(customers(job))]
    with closing(sqlite3.connect(job.database, timeout=30)) as database, database:
        database.execute(
            "CREATE TABLE IF NOT EXISTS customer"
            " (id TEXT PRIMARY KEY, name TEXT, email TEXT, num_thread INTEGER)"
        )
        # An activity can run twice, so the key is what makes it once for each row.
        database.executemany("INSERT OR REPLACE INTO customer VALUES (?, ?, ?, ?)", mine)
    return len(mine)


async def import_shard(shard: Shard, job: Job) -> int:
    workflow.logger.info("-- Starting thread %d/%d --", shard.num_thread, shard.nb_threads)
    return await workflow.execute_activity(
        import_lines, args=[shard, job], start_to_close_timeout=timedelta(minutes=5)
    )


@workflow.defn
class ShardedImport:
    @workflow.run
    async def run(self, job: Job = Job()) -> str:
        counts = await run_sharded(import_shard, job, nb_threads=job.nb_threads)
        return f"Imported {' + '.join(map(str, counts))} = {sum(counts)} rows into {job.database}"
