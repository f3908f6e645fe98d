"""The benchmark_jobs sample, with its bots as real processes, and the examples in its docs."""

import asyncio
import json
import os
import re
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pytest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.worker import Worker

from samples.benchmark_jobs.bot import Bot
from samples.benchmark_jobs.job import Compare
from samples.benchmark_jobs.model import Job, Pair, Run
from samples.benchmark_jobs.report import median_interval, summarize
from samples.benchmark_jobs.submit import cancel
from temporal_threads import ResourcePool, ThreadsPlugin
from temporal_threads.locks.status.query import query_state
from temporal_threads_dev_server import DevServer
from tests.dev_server.processes import is_running, wait_until_gone
from tests.support import until

ROOT = Path(__file__).parents[2]
SAMPLE = ["-m", "samples.benchmark_jobs"]


@pytest.fixture
async def server():
    """A server for one test, because the sample's task queues and lock namespace are fixed."""
    async with DevServer() as server:
        yield server


@pytest.fixture
async def python(server, tmp_path):
    started = []
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TEMPORAL_")}
    environment["TEMPORAL_ADDRESS"] = server.address
    environment["TEMPORAL_CONFIG_FILE"] = str(tmp_path / "temporal.toml")

    async def start(*words):
        started.append(
            await asyncio.create_subprocess_exec(
                sys.executable, *words, cwd=ROOT, env=environment, stdout=PIPE, stderr=PIPE
            )
        )
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def entries(journal):
    return [json.loads(line) for line in journal.read_text().splitlines()]


def interleavings(journal):
    """Return the runs in a bot's journal that their own end, or other half, does not follow."""
    steps = [(e["job"], e["pair"], e["side"], e["event"]) for e in sorted(journal, key=time_of)]
    found = []
    for (job, pair, side, event), after in pairwise(steps):
        first, second = "ab" if pair % 2 else "ba"
        if event == "start":
            expected = (job, pair, side, "end")
        elif side == first:
            expected = (job, pair, second, "start")
        else:
            continue
        if after != expected:
            found.append(((job, pair, side, event), after))
    return found


def time_of(entry):
    return entry["time"]


def hangs_once(marker):
    """Return a command that, on its first run only, writes its process ID and never ends."""
    return ["sh", "-c", 'if mkdir "$0.d"; then echo $$ >"$0"; exec sleep 600; fi', str(marker)]


async def pid_in(marker):
    async def written():
        return marker.exists() and marker.read_text().strip()

    return int(await until(written))


async def test_no_pair_is_interleaved_though_a_job_is_cancelled_and_a_bot_killed(
    server, python, tmp_path
):
    client = await Client.connect(server.address, plugins=[ThreadsPlugin()])
    journals = {name: tmp_path / f"{name}.jsonl" for name in ("one", "two")}

    async def start_bot(name):
        bot = await python(*SAMPLE, "bot", name, "--journal", journals[name])
        assert await bot.stdout.readline() == f"{name} is in the pool bots\n".encode()
        return bot

    async def start(name, a=("sleep", "0.01"), **options):
        job = Job(name, list(a), ["sleep", "0.05"], pairs=6, **options)
        return await client.start_workflow(Compare.run, job, id=name, task_queue="jobs")

    async def has_rejoined():
        query = "WorkflowType = 'Rejoin' AND ExecutionStatus = 'Completed'"
        return (await client.count_workflows(query)).count

    async def grace_is_over():
        return not (await query_state(client, "pool:perf:bots")).holders

    async with Worker(client, task_queue="jobs", workflows=[Compare]):
        bots = dict(zip(journals, await asyncio.gather(*map(start_bot, journals)), strict=True))
        doomed = await start("cancelled", hangs_once(tmp_path / "first"), bots_at_once=1)
        first = await pid_in(tmp_path / "first")
        hangs = hangs_once(tmp_path / "second")
        handles = [await start("survivor", hangs, bots_at_once=1, patience=8)]
        second = await pid_in(tmp_path / "second")
        handles += [await start("x"), await start("y")]

        await cancel(doomed)
        assert (await doomed.describe()).status == WorkflowExecutionStatus.CANCELED
        assert not is_running(first)

        [victim] = [n for n, file in journals.items() if entries(file)[0]["job"] == "survivor"]
        bots[victim].kill()
        await wait_until_gone(second)
        results = [await handle.result() for handle in handles]
        assert {pair.bot for pairs in results for pair in pairs} == set(journals) - {victim}

        await start_bot(victim)
        await until(has_rejoined)
        await until(grace_is_over)
        results += [await h.result() for h in [await start("p"), await start("q")]]

    for pairs in results:
        assert [pair.a.started < pair.b.started for pair in pairs] == [True, False] * 3
    for name, file in journals.items():
        # Each began with the pair that was cut short. The cancelled one ended before the next.
        journal = entries(file)
        cut_short = [entry["event"] for entry in journal[: 1 if name == victim else 2]]
        assert cut_short == (["start"] if name == victim else ["start", "end"])
        rest = journal[len(cut_short) :]
        assert time_of(journal[len(cut_short) - 1]) < min(map(time_of, rest))
        assert len(rest) == 4 * sum(pair.bot == name for pairs in results for pair in pairs)
        assert interleavings(rest) == []


def test_the_check_for_interleaving_can_fail():
    steps = ["x a start", "x a end", "y a start", "y a end", "x b start", "x b end"]
    journal = [
        dict(zip(("job", "side", "event"), step.split(), strict=True), pair=1, time=at)
        for at, step in enumerate(steps)
    ]
    assert interleavings(journal)[0] == (("x", 1, "a", "end"), ("y", 1, "a", "start"))


async def test_run_reports_each_job_as_a_table_and_as_json(server, python, tmp_path):
    jobs = [
        {"name": "fine", "a": ["true"], "b": ["true"], "pairs": 6, "labels": {"os": "linux"}},
        {"name": "broken", "a": ["true"], "b": ["sh", "-c", "echo no input >&2; exit 3"]},
        {"name": "endless", "a": ["sleep", "600"], "b": ["sleep", "600"], "timeout": 0.1},
    ]
    (tmp_path / "jobs").write_text(json.dumps(jobs))
    async with Bot(await Client.connect(server.address), "b", labels={"os": "linux"}).serving():
        run = await python(*SAMPLE, "run", tmp_path / "jobs", "--json", tmp_path / "report")
        out, err = await run.communicate()
    assert run.returncode == 1, err
    report = json.loads((tmp_path / "report").read_text())
    [fine] = report["jobs"]
    assert fine["interval"][0] <= fine["median_difference"] <= fine["interval"][1]
    assert f"{fine['median_difference'] * 1000:+.1f}" in out.decode().splitlines()[1].split()
    assert report["failures"] == {
        "broken": "CommandFailed: sh exited with status 3: no input",
        "endless": "CommandFailed: sleep ran for more than 0.1 s",
    }


@pytest.mark.parametrize(
    ("count", "ranks", "confidence"),
    [(6, (1, 6), 0.9688), (10, (2, 9), 0.9785), (20, (6, 15), 0.9586), (100, (40, 61), 0.9648)],
)
def test_the_interval_is_the_sign_tests(count, ranks, confidence):
    assert median_interval(range(count, 0, -1)) == pytest.approx((*ranks, confidence), abs=1e-4)


def test_an_outlier_does_not_move_the_verdict():
    def verdict(differences):
        pairs = [Pair(n, "bot", Run(0, 100), Run(0, 100 + d)) for n, d in enumerate(differences)]
        return summarize("job", pairs).verdict

    assert verdict([1] * 9 + [-90]) == "B is slower"
    assert verdict([-1] * 9 + [90]) == "B is faster"
    assert verdict([1] * 8 + [-1] * 2) == "no clear difference"


async def test_the_examples_in_the_docs_run(server, python, tmp_path):
    page = (ROOT / "docs" / "benchmark-jobs.md").read_text()
    blocks = re.findall(r"(?s)```python\n(.*?)```", page)
    assert blocks
    client = await Client.connect(server.address)
    await ResourcePool("perf", "bots", client=client).add("bot-1", labels={"os": "linux"})
    for number, block in enumerate(blocks):
        file = tmp_path / f"example_{number}.py"
        file.write_text(block)
        words = [file] if "__main__" in block else ["-m", "temporal_threads.cli", "run", file]
        process = await python(*words)
        out, err = await process.communicate()
        assert process.returncode == 0, err
        assert re.fullmatch(rb"bot-1 \d{16}\n", out)
