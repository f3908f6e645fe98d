"""Three threads import one customer list into SQLite, each taking its own lines.

temporal-threads run samples/sharded_import.py
temporal-threads run samples/sharded_import.py '{"source": "mine.csv", "nb_threads": 8}'

The list is UTF-8 CSV with the columns id, name and email, which commas, semicolons or tabs
separate. Running it again changes nothing.
"""

import csv
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TextIO

from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import Shard, run_sharded

COLUMNS = ["id", "name", "email"]
SEPARATORS = ",;\t"


@dataclass(frozen=True)
class Job:
    source: str | None = None
    """By default, the customers.csv beside this file."""
    database: str = "customers.sqlite3"
    nb_threads: int = 3


def customers(job: Job) -> Iterator[list[str]]:
    """Every shard reads the whole list, so each refuses a bad one before it commits."""
    path = Path(job.source or Path(__file__).with_name("customers.csv"))
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from rows_of(file)
        return
    except UnicodeDecodeError:
        problem = 'it is not UTF-8: in Excel, save it as "CSV UTF-8"'
    except (OSError, ValueError, csv.Error) as error:
        problem = str(error)
    raise ApplicationError(f"cannot import {path}: {problem}", non_retryable=True)


def rows_of(file: TextIO) -> Iterator[list[str]]:
    """Give each row's id, name and email, or raise ``ValueError`` with what to change."""
    # Excel reads a first line such as "sep=;" as a setting, and some exports begin with one.
    lines = ((n, line) for n, line in enumerate(file, 1) if line.strip(SEPARATORS + " \r\n"))
    above, first = next(((n, line) for n, line in lines if not line.startswith("sep=")), (1, ""))
    separator = max(SEPARATORS, key=first.count)
    header = [cell.strip().lower() for cell in next(csv.reader([first], delimiter=separator), [])]
    if missing := [column for column in COLUMNS if column not in header]:
        raise ValueError(
            f"line {above}, {first.strip()[:60]!r}, does not name {', '.join(missing)}: the list "
            "must begin with a row of column names, so add those, or delete any rows above it"
        )
    reader, seen = csv.reader(file, delimiter=separator, strict=True), set()
    for cells in (cells for cells in reader if "".join(cells).strip()):
        line = above + reader.line_num
        if len(cells) != len(header):
            raise ValueError(f"line {line} needs {len(header)} cells, and has {len(cells)}")
        row = [cells[header.index(column)].strip() for column in COLUMNS]
        if not row[0].isdecimal() or row[0] in seen:
            raise ValueError(f"line {line} needs a new numeric id, in digits only, not {row[0]!r}")
        seen.add(row[0])
        yield row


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
