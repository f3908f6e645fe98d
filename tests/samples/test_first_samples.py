"""The samples that `make demo` starts with, run as it runs them."""

import asyncio
import importlib
import re
import sqlite3
import sys
from asyncio.subprocess import PIPE
from contextlib import closing
from pathlib import Path

import pytest
from temporalio.exceptions import ApplicationError

from samples import sharded_import
from temporal_threads.cli.definitions import find_definitions

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture
def run(temporal_server, temporal, tmp_path):
    async def run(sample, *args, status=0):
        process = await asyncio.create_subprocess_exec(
            *(Path(sys.executable).with_name("temporal-threads"), "run", SAMPLES / sample, *args),
            *("--address", temporal_server.address, "--task-queue", temporal.task_queue),
            *("--lock-task-queue", temporal.plugin.lock_task_queue),
            cwd=tmp_path,
            stdout=PIPE,
            stderr=PIPE,
        )
        out, err = (text.decode() for text in await process.communicate())
        assert process.returncode == status, err
        temporal.know(*workflows_in(sample))
        return out.splitlines(), err

    return run


def workflows_in(sample):
    module = importlib.import_module(f"samples.{sample.removesuffix('.py')}")
    return find_definitions([module]).workflows


@pytest.mark.slow
@pytest.mark.parametrize("child_workflow", ["false", "true"])
async def test_threads(run, temporal, child_workflow):
    out, _ = await run("threads.py", f'{{"time_scale": 0.01, "child_workflow": {child_workflow}}}')
    assert out == [
        "Hello from the parent thread: parent-var, as the parent declared it",
        "Hello from the child thread: the child's input",
        "Hello from the child thread: parent-var, as the parent declared it",
        "Hello from the parent thread: parent-var, as the child changed it",
    ]
    assert len(await temporal.histories()) == (2 if child_workflow == "true" else 1)


@pytest.mark.slow
async def test_sharded_import(run, tmp_path):
    for _ in range(2):
        out, err = await run("sharded_import.py")
        assert out == ["Imported 3 + 4 + 3 = 10 rows into customers.sqlite3"]
    assert re.findall("-- .* --", err) == [f"-- Starting thread {n}/3 --" for n in (1, 2, 3)]
    with closing(sqlite3.connect(tmp_path / "customers.sqlite3")) as database:
        rows = database.execute("SELECT id, num_thread, name FROM customer ORDER BY id").fetchall()
    assert [row[:2] for row in rows] == [(str(100 + line), line % 3 + 1) for line in range(1, 11)]
    assert (rows[2][2], rows[4][2]) == ("Cedar, Elm & Co", "Épicéa Café")


async def test_sharded_import_refuses_a_bad_list_whole(run, tmp_path):
    (tmp_path / "bad.csv").write_text("id,name,email\n1,a,a@a.example\n\n1,b,b@b.example\n")
    _, err = await run("sharded_import.py", '{"source": "bad.csv"}', status=1)
    assert "cannot import bad.csv: line 4 needs a new numeric id" in err
    assert not (tmp_path / "customers.sqlite3").exists()


LIST = 'id,name,email\r\n105,"Épicéa; Café",orders@epicea.example\r\n'


def read_list(tmp_path, data):
    (tmp_path / "list.csv").write_bytes(data)
    return list(sharded_import.customers(sharded_import.Job(str(tmp_path / "list.csv"))))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + LIST,
        LIST.replace(",", ";"),
        LIST.replace(",", "\t"),
        LIST.replace("\n", ""),
        "sep=;\r\n" + LIST.replace(",", ";"),
        ",,\r\n" + LIST + ",,\r\n",
    ],
)
def test_sharded_import_reads_what_spreadsheets_save(tmp_path, text):
    assert read_list(tmp_path, text.encode()) == [["105", "Épicéa; Café", "orders@epicea.example"]]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (LIST.encode("cp1252"), 'save it as "CSV UTF-8"'),
        (LIST.encode("utf-16"), 'save it as "CSV UTF-8"'),
        (f"Customers,,\r\n{LIST}".encode(), "line 1, 'Customers,,', .* delete any rows above"),
        (LIST.replace("email", "mail").encode(), "does not name email"),
        (LIST.replace("105", "105.0").encode(), "line 2 .* in digits only, not '105.0'"),
        (f"{LIST}106,Fir".encode(), "line 3 needs 3 cells, and has 2"),
    ],
)
def test_sharded_import_says_what_to_change(tmp_path, data, said):
    with pytest.raises(ApplicationError, match=said):
        read_list(tmp_path, data)


async def test_mutex(run):
    (*turns, result), _ = await run("mutex.py")
    jobs = [line.split()[0] for line in turns[::2]]
    tokens = [int(line.split()[-1]) for line in turns[::2]]
    assert sorted(jobs) == ["job-1", "job-2", "job-3", "job-4"]
    assert turns[1::2] == [f"{job} is done with bot-123" for job in jobs]
    assert tokens == sorted(set(tokens))
    assert result == "4 jobs had bot-123 to themselves"


async def test_the_manuals_first_example_is_the_hello_sample_and_prints_what_it_shows(run):
    readme = (SAMPLES.parent / "docs" / "README.md").read_text()
    assert f"```python\n{(SAMPLES / 'hello.py').read_text()}```" in readme
    [printed], _ = await run("hello.py")
    assert f"run samples/hello.py\n{printed}\n" in readme
