"""The thread tree, as gathered from workers or from a replay."""

import asyncio
import inspect
import json
import traceback
from datetime import date

import pytest
from temporalio import client, worker, workflow
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    Channel,
    ChildWorkflow,
    ResourcePool,
    ThreadFailedError,
    Variable,
    WaitGroup,
    all_settled,
    go,
    on_interrupt,
    select,
    signal_channel,
    spawn,
    spawn_each,
    thread,
    wait_all,
    wait_any,
)
from temporal_threads.cli.tree_report import as_json
from temporal_threads.observe.collect.queries import NoAnswerError, RunQuerier
from temporal_threads.observe.collect.replaying import ReplayingQuerier
from temporal_threads.observe.collect.tree import UnknownThreadError, not_shown, walk
from temporal_threads.observe.record.journal import FIRST_FAILURES, RECENT_THREADS
from temporal_threads.observe.record.snapshot import JOURNAL_QUERY, TREE_QUERY
from tests.locks.support import take
from tests.observe.support import by_name, tree_of, tree_when, waits
from tests.support import MINUTE, fail, forever, gate, mutex, note, own_name, until, workflows_of

with workflow.unsafe.imports_passed_through():
    from tests.test_plugin import ENCRYPTING, Patient

COUNT = Variable("count", int)
PATIENT = Variable("patient", Patient)
TEXT = Variable("text", str)


async def iterates(channel):
    async for _ in channel:
        pass


async def joins(other):
    await other


async def leaves_a_child():
    spawn(forever, name="left behind")
    go(forever, name="not waited for")


async def gathers():
    await asyncio.gather(gate("gathered"), workflow.sleep(600))


async def is_interrupted():
    on_interrupt("halt", lambda: gate("halted"))
    await forever()


async def sends_by_generator(channel):
    async def steps():
        yield await channel.send(1)

    async for _ in steps():
        pass


@thread
async def waits_in_every_way() -> None:
    COUNT.declare(3)
    group = WaitGroup()
    group.add(2)
    first = spawn(iterates, Channel(name="jobs"), name="receives")
    second = spawn(sends_by_generator, Channel(), name="sends")
    spawn(signal_channel("order").receive, name="listens")
    spawn(select, Channel(name="a"), Channel(name="b").sending(1), first, name="selects")
    spawn(group.wait, name="group")
    spawn(joins, first, name="joins")
    spawn(wait_any, first, second, name="any")
    spawn(leaves_a_child, name="exits")
    spawn(COUNT.wait_until, lambda n: n > 5, name="variable")
    spawn(workflow.wait_condition, lambda: False, name="condition")
    spawn(asyncio.sleep, 600, name="sleeps")
    spawn(gathers, name="gathers")
    spawn(is_interrupted, name="paused")
    spawn_each(lambda _: forever(), "ab", limit=1, name="queued")
    await gate("ready")


async def test_each_kind_of_wait_is_told_by_a_worker_and_by_a_replay(replaying_runner):
    async with replaying_runner.running(waits_in_every_way) as handle:
        await handle.signal("halt")
        await replaying_runner.seen("ready", "gathered", "halted")
        before = await handle.fetch_history()
        tree = await tree_of(handle, replaying_runner.client)
        await handle.query(JOURNAL_QUERY, result_type=RawValue)
        assert (await tree_of(handle, replaying_runner.client)).root == tree.root
        assert (await handle.fetch_history()).events == before.events
        replaying = ReplayingQuerier(replaying_runner.client, 60, workflows_of(waits_in_every_way))
        assert (await tree_of(handle, replaying_runner.client, replaying)).root == tree.root
    threads = by_name(tree.root)
    assert {name: waits(thread) for name, thread in threads.items()} == {
        "entrypoint": ["activity gate"],
        "receives": ["a value from channel 'jobs'"],
        "sends": ["room in a channel"],
        "listens": ["a value from channel 'order'"],
        "selects": [
            "the first of: a value from channel 'a', room in channel 'b', thread 0.1 (receives)"
        ],
        "group": ["a wait group at 2"],
        "joins": ["thread 0.1 (receives)"],
        "any": ["any of: thread 0.1 (receives), thread 0.2 (sends)"],
        "exits": ["its children: thread 0.8.1 (left behind)"],
        "left behind": ["a future"],
        "not waited for": ["a future"],
        "variable": ["variable 'count'"],
        "condition": ["a condition"],
        "sleeps": ["a timer"],
        "gathers": ["activity gate", "a timer"],
        "paused": ["its interrupt handler, thread 0.13.1 (<lambda>)", "a future"],
        "<lambda>": ["activity gate"],
        "queued": ["its turn under spawn_each's limit"],
    }
    assert tree.census == {"running": 17, "paused": 1, "pending": 1}
    assert threads["sleeps"].waits[0].until == pytest.approx(
        threads["sleeps"].began + 600, abs=1e-3
    )
    (at,) = threads["receives"].stack
    assert (at.file, at.line) == (__file__, inspect.getsourcelines(iterates)[1] + 1)
    assert [at.function for at in tree.root.stack] == ["gate", "waits_in_every_way"]
    assert [(v.name, v.json) for v in tree.root.variables] == [("count", "3")]


@thread
async def holds(name: str) -> None:
    async with mutex().lock("bot", 600):
        await gate(name)


@thread
async def nests() -> None:
    COUNT.declare(7)
    await spawn(holds, "holder", name="holder")


@thread
async def competes() -> None:
    spawn(nests, placement=ChildWorkflow())
    await gate("go on")
    spawn_each(holds, "abcde", name="waiter", placement=ChildWorkflow())


async def test_the_tree_crosses_child_workflows_and_names_a_locks_holder(runner):
    def all_queued(root):
        # The lock is asked last, so it may count a waiter that had not asked when it was seen.
        waiting = [(t.group.count, w.waiters) for t in walk(root) for w in t.waits if w.lock_id]
        return waiting == [(5, 5)]

    async with runner.running(competes) as handle:
        await runner.seen("holder")
        runner.open("go on")
        tree = await tree_when(handle, runner.client, all_queued)
        inner = (await tree_of(handle, runner.client, path="0.1.1")).root
        member = (await tree_of(handle, runner.client, path="0.4")).root
        shallow = (await tree_of(handle, runner.client, max_workflows=0)).root
        with pytest.raises(UnknownThreadError):
            await tree_of(handle, runner.client, path="0.1.9")
    threads = by_name(tree.root)
    assert [(t.path, t.group.count) for t in threads.values()] == [
        ("0", 0),
        ("0.1", 0),
        ("0.1.1", 0),
        ("0.2", 5),
    ]
    assert tree.census == {"running": 8}
    assert threads["nests"].variables[0].json == "7"
    (holder,) = threads["waiter"].waits[0].holders
    assert (holder.path, holder.name) == ("0.1.1", "holder")
    assert holder.token == threads["holder"].holds[0].token
    assert inner == threads["holder"]
    assert member.waits[0].holders[0].workflow_id == threads["nests"].workflow_id
    assert all("not looked into" in child.notes[0] for child in shallow.children)


@thread
async def shares_a_member(held: str, wanted: str) -> None:
    async def use(kind, name):
        async with take(kind):
            await gate(name)

    await ResourcePool(own_name(), "r").add("r")
    spawn(use, held, "holder", name="holder")
    await gate("go on")
    spawn(use, wanted, "waiter", name="waiter")


@pytest.mark.parametrize("kinds", ["pool pool", "pool mutex", "mutex pool"])
async def test_a_wait_for_a_pools_member_names_its_holder(runner, kinds):
    def holders(root):
        return [h.name for t in walk(root) for wait in t.waits for h in wait.holders]

    async with runner.running(shares_a_member, *kinds.split()) as handle:
        await runner.seen("holder")
        runner.open("go on")
        assert holders((await tree_when(handle, runner.client, holders)).root) == ["holder"]


@thread
async def keeps_a_secret(depth: int) -> None:
    PATIENT.declare(Patient(name="Wrennik Oddfellow", born=date(2001, 2, depth + 1)))
    TEXT.declare("x" * 5_000)
    await (spawn(keeps_a_secret, 0, placement=ChildWorkflow()) if depth else gate("deep"))


@pytest.mark.parametrize("temporal_options", [{"data_converter": ENCRYPTING}], ids=[""])
async def test_variables_pass_the_converter_and_the_codec(runner, temporal_server):
    async with runner.running(keeps_a_secret, 1) as handle:
        await runner.seen("deep")
        root = (await tree_of(handle, runner.client)).root
        plain = await Client.connect(temporal_server.address)
        sent = await plain.get_workflow_handle(handle.id).query(TREE_QUERY, result_type=RawValue)
        with pytest.raises(NoAnswerError, match="pass --client with its codec"):
            await tree_of(handle, plain)
    assert sent.payload.metadata["encoding"] == b"binary/encrypted"
    assert [json.loads(t.variables[0].json) for t in walk(root)] == [
        {"name": "Wrennik Oddfellow", "born": "2001-02-02"},
        {"name": "Wrennik Oddfellow", "born": "2001-02-01"},
    ]


async def ends(n):
    if n < 2 * FIRST_FAILURES:
        TEXT.declare("y" * 900)
        raise ApplicationError(f"item {n} is bad")


@thread
async def crowds() -> None:
    jobs = Channel(name="jobs")
    await all_settled(*spawn_each(ends, range(RECENT_THREADS + 500)))
    for batch in range(10):
        for n in range(1000):
            go(iterates, jobs, name=f"worker-{batch}{n:03}")
        await asyncio.sleep(0.001)
    for n in range(500):
        go(forever, name="".join(chr(0x4E00 + n + i) for i in range(200)))
    await gate("ready")


@pytest.mark.slow
async def test_ten_thousand_threads_make_a_small_answer(runner):
    # The machine's load must not decide whether an activation counts as stuck.
    async with runner.running(crowds, debug_mode=True) as handle:
        await runner.seen("ready")
        tree = await tree_of(handle, runner.client)
        one = (await tree_of(handle, runner.client, path="0.5000")).root
        sizes = [
            len((await handle.query(name, result_type=RawValue)).payload.data)
            for name in (TREE_QUERY, JOURNAL_QUERY)
        ]
    assert tree.census == {"running": 10_501, "failed": 200, "completed": 1_300}
    failed, workers, *unlike = tree.root.children
    assert (failed.path, failed.group.count) == ("0.1", FIRST_FAILURES)
    assert failed.failure.message == "item 0 is bad"
    assert (workers.group.count, workers.group.last_name) == (10_000, "worker-9999")
    assert 0 < len(unlike) < 30
    assert not_shown(tree.root) == 12_000 - FIRST_FAILURES - 10_000 - len(unlike)
    assert (one.name, waits(one)) == ("worker-3499", ["a value from channel 'jobs'"])
    assert sizes[0] < 50_000
    assert sizes[1] < 1_000_000


@thread
async def fails_with_a_variable() -> None:
    COUNT.declare(13)
    await fail("no such bot")


@thread
async def closes() -> None:
    COUNT.declare(1)
    go(forever)
    await wait_all(spawn(note, "fine"))
    for placement in (None, ChildWorkflow()):
        with pytest.raises(ThreadFailedError):
            await spawn(fails_with_a_variable, placement=placement)
    await COUNT.set(2)


async def test_a_closed_run_shows_how_its_threads_ended(runner):
    async with runner.running(closes) as handle:
        await runner.result(handle)
        root = (await tree_of(handle, runner.client)).root
    assert [t.status for t in walk(root)] == [
        "completed",
        "cancelled",
        "completed",
        "failed",
        "failed",
    ]
    assert root.variables[0].json == "2"
    for failed in root.children[2:]:
        assert (failed.failure.type, failed.failure.message) == ("ApplicationError", "no such bot")
        assert [at.function for at in failed.stack] == ["fail", "fails_with_a_variable"]
        assert failed.variables[0].json == "13"
    with pytest.raises(NoAnswerError, match="no worker answered on task queue test-"):
        await tree_of(handle, runner.client, RunQuerier(runner.client, 0.3))
    replaying = ReplayingQuerier(runner.client, 60, workflows_of(closes))
    assert (await tree_of(handle, runner.client, replaying)).root == root


@workflow.defn
class Ordinary:
    """Never uses the library."""

    @workflow.run
    async def run(self, depth: int) -> None:
        if depth:
            await workflow.execute_child_workflow(Ordinary.run, 0)
        await workflow.execute_activity("fail", "again", start_to_close_timeout=MINUTE)


async def test_ordinary_workflows_retries_and_a_terminated_run_are_shown(runner):
    async with runner.running(Ordinary, 1) as handle:
        tree = await tree_when(handle, runner.client, lambda r: r.children and r.children[0].notes)
        (child,) = tree.root.children
        await handle.terminate()
        ended = await tree_of(handle, runner.client)
    assert (child.path, child.name, waits(child)) == ("0", "Ordinary", ["activity fail"])
    assert child.notes[0].endswith("after ApplicationError: again")
    assert (ended.root.status, waits(ended.root)) == ("terminated", ["child workflow Ordinary"])


@thread
async def wedges() -> None:
    await spawn(gate, "before the bug", name="last seen")
    raise ZeroDivisionError


async def test_a_replay_shows_a_run_whose_task_keeps_failing(runner):
    runner.open("before the bug")
    async with runner.running(wedges) as handle:

        async def is_retried():
            return (await handle.describe()).raw_description.pending_workflow_task.attempt > 1

        await until(is_retried)
    root = (
        await tree_of(handle, runner.client, ReplayingQuerier(runner.client, 60, [wedges.workflow]))
    ).root
    assert waits(root) == ["thread 0.1 (last seen)"]
    with pytest.raises(NoAnswerError, match="its task has failed"):
        await tree_of(handle, runner.client, RunQuerier(runner.client, 0.3))
    with pytest.raises(NoAnswerError, match="has the type wedges: add its module"):
        await tree_of(handle, runner.client, ReplayingQuerier(runner.client, 60, [Ordinary]))


class Auditing(client.Interceptor, worker.Interceptor):
    def workflow_interceptor_class(self, input):
        return Audited


class Audited(worker.WorkflowInboundInterceptor):
    async def execute_workflow(self, input):
        await note("audit")
        return await super().execute_workflow(input)


@thread
async def sleeps_for_ages() -> None:
    go(workflow.sleep, 9_000 * 365 * 86_400)
    await gate("asleep")


@pytest.mark.parametrize("temporal_options", [{"interceptors": [Auditing()]}], ids=[""])
async def test_a_replay_has_the_clients_interceptors(runner):
    async with runner.running(sleeps_for_ages) as handle:
        await runner.seen("audit", "asleep")
    replaying = ReplayingQuerier(runner.client, 60, workflows_of(sleeps_for_ages))
    tree = await tree_of(handle, runner.client, replaying)
    assert waits(tree.root) == ["activity gate"]
    assert as_json(tree)["thread"]["children"][0]["waits"][0]["until"].startswith("9999-")


@thread
async def misuses_a_variable(declared: bool) -> None:
    secret, number = "hunter" + "2", Variable("text", int | None)
    if declared:
        TEXT.declare(secret)
        await number.get()
    else:
        number.declare(secret)


@pytest.mark.parametrize("declared", [False, True])
async def test_a_value_of_the_wrong_type_reaches_neither_the_log_nor_the_failure(
    runner, caplog, declared
):
    bug = await runner.bug(misuses_a_variable, declared)
    assert "variable 'text'" in str(bug)
    assert "hunter2" not in caplog.text + "".join(traceback.format_exception(bug))
