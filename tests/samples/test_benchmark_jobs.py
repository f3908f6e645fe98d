"""The benchmark_jobs sample, with its bots as real processes, and the examples in its docs."""

import asyncio
import json
import os
import re
import shlex
import signal
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress
from itertools import groupby, pairwise
from pathlib import Path

import pytest
from temporalio.client import Client, WorkflowExecutionStatus

from samples.benchmark_jobs import membership
from samples.benchmark_jobs.bot import Bot
from samples.benchmark_jobs.model import Bisection, Job, Pair, Run
from samples.benchmark_jobs.report import conclude, median_interval, summarize
from samples.benchmark_jobs.submit import cancel, jobs_worker, run_jobs, start
from temporal_threads import LockLostError, Mutex, ResourcePool
from temporal_threads.client.events import next_run_id
from temporal_threads.locks.status.query import query_state
from temporal_threads_dev_server import DevServer
from tests.dev_server.processes import is_running, wait_until_gone
from tests.support import until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SAMPLE = ["-m", "samples.benchmark_jobs"]
CLI = ["-m", "temporal_threads.cli"]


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
    client = await Client.connect(server.address)
    journals = {name: tmp_path / f"{name}.jsonl" for name in ("one", "two")}

    async def start_bot(name):
        bot = await python(*SAMPLE, "bot", name, "--journal", journals[name])
        assert await bot.stdout.readline() == f"{name} is in the pool bots\n".encode()
        return bot

    async def submit(name, a=("sleep", "0.01"), **options):
        return await start(client, Job(name, list(a), ["sleep", "0.05"], pairs=6, **options))

    async def has_rejoined():
        query = "WorkflowType = 'Rejoin' AND ExecutionStatus = 'Completed'"
        return (await client.count_workflows(query)).count

    async def grace_is_over():
        return not (await query_state(client, "pool:perf:bots")).holders

    async with jobs_worker(client):
        bots = dict(zip(journals, await asyncio.gather(*map(start_bot, journals)), strict=True))
        doomed = await submit("cancelled", hangs_once(tmp_path / "first"), bots_at_once=1)
        first = await pid_in(tmp_path / "first")
        hangs = hangs_once(tmp_path / "second")
        handles = [await submit("survivor", hangs, bots_at_once=1, patience=8)]
        second = await pid_in(tmp_path / "second")
        handles += [await submit("x"), await submit("y")]

        await cancel(doomed)
        assert (await doomed.describe()).status == WorkflowExecutionStatus.CANCELED
        assert not is_running(first)

        [victim] = [n for n, file in journals.items() if entries(file)[0]["job"] == "survivor"]
        bots[victim].kill()
        await wait_until_gone(second)
        results = [await handle.result() for handle in handles]
        assert {pair.bot for pairs in results for pair in pairs} == set(journals) - {victim}
        pool = ResourcePool("perf", "bots", client=client)
        assert (await membership.drained_by(pool))[victim] == membership.SILENCE

        await start_bot(victim)
        await until(has_rejoined)
        assert (await membership.drained_by(pool))[victim] is None
        await until(grace_is_over)
        results += [await h.result() for h in [await submit("p"), await submit("q")]]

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


async def test_an_urgent_job_gets_the_next_free_bot(server, tmp_path):
    client, journal = await Client.connect(server.address), tmp_path / "journal"
    async with jobs_worker(client):
        handles = []
        for name, priority in {"nightly": 5, "usual": 3, "urgent": 1}.items():
            job = Job(name, ["true"], ["true"], pairs=6, bots_at_once=6, priority=priority)
            handles.append(await start(client, job))
        await until_waiting(client, 18)
        async with Bot(client, "b", journal=journal).serving():
            for handle in handles:
                await handle.result()
    order = [job for job, _ in groupby(entry["job"] for entry in entries(journal))]
    assert order == ["urgent", "usual", "nightly"]


async def test_an_operators_drain_outlasts_a_bots_silence_and_restart(server):
    client = await Client.connect(server.address)
    pool = ResourcePool("perf", "bots", client=client)
    async with jobs_worker(client):
        async with Bot(client, "b").serving():
            await pool.drain("b", by="ada", reason="battery")
            await membership.drain(pool, "b", by=membership.SILENCE, reason="silent")
        async with Bot(client, "b").serving():
            assert await membership.drained_by(pool) == {"b": "ada"}
            await pool.restore("b")
        await membership.drain(pool, "b", by=membership.SILENCE, reason="silent")
        assert await membership.drained_by(pool) == {}


async def lose_a_lease(client, bot):
    with pytest.raises(LockLostError):
        async with Mutex("perf", client=client).lock(bot, 1, grace=0):
            await asyncio.Future()


async def test_a_bot_cleans_up_at_first_and_after_a_lost_lease_and_drains_if_it_cannot(
    server, tmp_path
):
    client, log = await Client.connect(server.address), tmp_path / "log"
    pool = ResourcePool("perf", "bots", client=client)
    job = Job("job", ["true"], ["true"], pairs=6)
    clean_up = ["sh", "-c", 'echo cleaned >>"$0"; test ! -e "$0.broken"', str(log)]

    async def clean_ups_after(job):
        await (await start(client, job)).result()
        return log.read_text().count("cleaned")

    async with jobs_worker(client), Bot(client, "b", clean_up=clean_up).serving():
        assert await clean_ups_after(job) == 1
        await lose_a_lease(client, "b")
        assert await clean_ups_after(job) == 2
        await lose_a_lease(client, "b")
        bisection = Bisection("bisect", ["sleep", "{build}"], ["0", "0.1"])
        assert await clean_ups_after(bisection) == 3

        await lose_a_lease(client, "b")
        log.with_suffix(".broken").touch()
        handle = await start(client, job)
        await until_drained(pool, "b", by="b")
        async with Bot(client, "other").serving():
            assert {pair.bot for pair in await handle.result()} == {"other"}


async def until_drained(pool, bot, by):
    async def is_drained():
        return (await membership.drained_by(pool)).get(bot) == by

    await until(is_drained)


async def until_waiting(client, count):
    async def are_waiting():
        state = await query_state(client, "pool:perf:bots")
        return state and len(state.waiters) == count and state

    return await until(are_waiting)


def at_build(index, command):
    return f'if [ "$0" = {index} ]; then {shlex.join(command)}; fi; '


def planted(culprit, builds, **options):
    """Return a bisection of builds that sleep for longer from the one at ``culprit`` on."""
    script = f'if [ "$0" -lt {culprit} ]; then sleep 0.02; else sleep 0.15; fi'
    names = [str(index) for index in range(builds)]
    return Bisection("bisect", ["sh", "-c", script, "{build}"], names, min_slowdown=1, **options)


async def test_a_bisection_keeps_its_bot_from_a_rival_until_it_has_found_the_culprit(
    server, tmp_path
):
    client, journal = await Client.connect(server.address), tmp_path / "journal"
    job, marker = planted(41, 64), tmp_path / "marker"
    # The second step is the first to time build 31. It waits there until the rival has asked.
    job.command[2] = at_build(31, hangs_once(marker)) + job.command[2]
    async with jobs_worker(client), Bot(client, "b", journal=journal).serving():
        handle = await start(client, job)
        pid = await pid_in(marker)
        rival = await start(client, Job("rival", ["true"], ["true"], pairs=6, priority=1))
        [holder] = (await until_waiting(client, 2)).holders
        assert holder.deadline_ms > holder.granted_ms + holder.request.timeout_ms
        os.kill(pid, signal.SIGTERM)
        finding = conclude(job, await handle.result())
        await rival.result()
    assert (finding.verdict, finding.culprit) == ("regression", "41")
    order = [job for job, _ in groupby(entry["job"] for entry in entries(journal))]
    assert order == ["bisect", "rival"]
    run_id, runs = handle.first_execution_run_id, 0
    while run_id:
        history = await client.get_workflow_handle(handle.id, run_id=run_id).fetch_history()
        run_id, runs = next_run_id(history.events[-1]), runs + 1
    assert runs == len(finding.steps) >= 8


async def test_a_bisection_finds_a_culprit_at_either_end_or_says_that_there_is_none(server):
    client = await Client.connect(server.address)
    async with Bot(client, "a").serving(), Bot(client, "b").serving():
        results = await run_jobs(client, [planted(1, 4), planted(3, 4), planted(64, 64)])
    found = [(finding.verdict, finding.culprit) for finding in results.bisections]
    assert found == [("regression", "1"), ("regression", "3"), ("no regression", None)]


async def test_a_bisection_goes_on_with_another_bot_when_its_own_is_killed(
    server, python, tmp_path
):
    client, marker = await Client.connect(server.address), tmp_path / "marker"
    pool = ResourcePool("perf", "bots", client=client)
    job = planted(3, 4, patience=8)
    # The third step is the first to time build 2.
    job.command[2] = at_build(2, hangs_once(marker)) + job.command[2]
    async with jobs_worker(client):
        doomed = await python(*SAMPLE, "bot", "doomed")
        handle = await start(client, job)
        await pid_in(marker)
        doomed.kill()
        async with Bot(client, "spare").serving():
            search = await handle.result()
        assert await membership.drained_by(pool) == {"doomed": membership.SILENCE}
        async with Bot(client, "doomed").serving():
            assert await membership.drained_by(pool) == {"doomed": None}
    assert conclude(job, search).culprit == "3"
    assert [(step.bot, step.a, step.b) for step in search.steps] == [
        ("doomed", 0, 3),
        ("doomed", 0, 1),
        ("spare", 0, 3),
        ("spare", 0, 2),
        ("spare", 2, 3),
    ]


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
        {"name": "two", "command": ["sleep", "{build}"], "builds": ["0", "0.2"], "priority": 1},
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
    [two] = report["bisections"]
    assert (two["verdict"], two["culprit"]) == ("regression", "0.2")
    assert out.decode().splitlines()[2].startswith("two: build 0.2 is the culprit: from build 0 to")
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


EXAMPLES = {
    f"{page}_{number}".replace("-", "_"): code
    for page in ("locks-from-scripts", "benchmark-jobs")
    for number, code in enumerate(
        re.findall(r"(?s)```python\n(.*?)```", (ROOT / f"docs/guides/{page}.md").read_text()), 1
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
async def test_an_example_in_the_docs_runs(name, server, python, tmp_path):
    code, file = EXAMPLES[name], tmp_path / f"{name}.py"
    file.write_text(code.replace("localhost:7233", server.address))
    client = await Client.connect(server.address)
    await ResourcePool("perf", "bots", client=client).add("bot-1", labels={"os": "linux"})
    if "task_queue=lease.resource" in code:
        await python(*CLI, "worker", file, "--task-queue", "bot-1")
    process = await (python(file) if "__main__" in code else python(*CLI, "run", file))
    out, err = await process.communicate()
    assert process.returncode == 0, err
    # Each example reports the machine that it held.
    assert b"bot-1" in out
