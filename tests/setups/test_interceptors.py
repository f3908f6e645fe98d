"""A user's interceptor sees each of the user's calls once, whether it is before ours or after."""

from collections import Counter

import pytest
from temporalio import activity, client, workflow
from temporalio.plugin import SimplePlugin
from temporalio.worker import (
    ActivityInboundInterceptor,
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)

from temporal_threads import (
    ChildWorkflow,
    Limits,
    continue_as_new,
    signal_channel,
    spawn,
    thread,
    wait_all,
)
from tests.setups.support import use_plugins
from tests.support import LIGHT_RUNNER, MINUTE, gate, mutex, note


class Counts(Interceptor):
    """Counts calls by their kind and name."""

    def __init__(self):
        self.calls = Counter()

    def intercept_activity(self, next):
        calls = self.calls

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                calls["execute_activity", activity.info().activity_type] += 1
                return await super().execute_activity(input)

        return Inbound(next)

    def workflow_interceptor_class(self, input):
        def counting(base, **name_fields):
            def method(kind, field):
                def call(interceptor, input):
                    if not workflow.unsafe.is_replaying_history_events():
                        self.calls[kind, field and getattr(input, field)] += 1
                    return getattr(interceptor.next, kind)(input)

                return call

            return type("Counting", (base,), {k: method(k, v) for k, v in name_fields.items()})

        outbound = counting(
            WorkflowOutboundInterceptor,
            start_activity="activity",
            start_local_activity="activity",
            start_child_workflow="workflow",
            signal_child_workflow="signal",
            signal_external_workflow="signal",
            continue_as_new=None,
        )
        inbound = counting(
            WorkflowInboundInterceptor,
            handle_signal="signal",
            handle_query="query",
            handle_update_handler="update",
        )
        inbound.init = lambda self, next: self.next.init(outbound(next))
        return inbound

    def of_the_user(self):
        ours = ("temporal-threads", "acquire-lock-event", "release-lock-event")
        return {key: n for key, n in self.calls.items() if not (key[1] or "").startswith(ours)}


class CountsOnTheClient(Counts, client.Interceptor):
    """temporalio puts a client's interceptors before all of the worker's."""


@pytest.fixture(params=["on the client", "before ours", "after ours"])
def counts(request, runner):
    if request.param == "on the client":
        counts = CountsOnTheClient()
        use_plugins(runner, "ours first", interceptors=[counts])
    else:
        counts = Counts()
        order = "ours last" if request.param == "before ours" else "ours first"
        use_plugins(runner, order, SimplePlugin("counts", interceptors=[counts]))
    return counts


@thread
async def listens() -> None:
    await signal_channel("to child").receive()
    await signal_channel("to other").receive()


@thread
async def child_thread() -> None:
    pass


@thread
async def makes_every_call(form: str) -> int | None:
    unread = signal_channel("unread", int)
    if not form:
        return await unread.receive()
    async with mutex().lock("r", 60):
        # There are more of these than one workflow task may send, so some wait for their turn.
        await wait_all(*(spawn(note, "x" * 30_000) for _ in range(4)))
        await workflow.execute_local_activity("note", "local", start_to_close_timeout=MINUTE)
        await spawn(child_thread, placement=ChildWorkflow())
        child = await workflow.start_child_workflow(listens.workflow.run)
        await child.signal("to child")
        await workflow.get_external_workflow_handle(child.id).signal("to other")
        await child
    if form == "deferred":
        await continue_as_new(lambda: [""])
    workflow.continue_as_new("")


@pytest.mark.parametrize("form", ["plain", "deferred"])
@pytest.mark.parametrize("temporal_options", [{"limits": Limits(task_bytes=100_000)}], ids=[""])
async def test_each_command_is_seen_once(runner, counts, form):
    async with runner.worker(makes_every_call, workflow_runner=LIGHT_RUNNER):
        signal = {"start_signal": "unread", "start_signal_args": [7]}
        assert await runner.result(await runner.start(makes_every_call, form, **signal)) == 7
    assert counts.of_the_user() == {
        ("start_activity", "note"): 4,
        ("start_local_activity", "note"): 1,
        ("execute_activity", "note"): 5,
        ("start_child_workflow", "child_thread"): 1,
        ("start_child_workflow", "listens"): 1,
        ("signal_child_workflow", "to child"): 1,
        ("signal_external_workflow", "to other"): 1,
        ("handle_signal", "to child"): 1,
        ("handle_signal", "to other"): 1,
        ("handle_signal", "unread"): 1,
        ("continue_as_new", None): 1,
    }


@workflow.defn
class HoldsSignals:
    """Its second run continues as new at once, and so holds the first run's signals again."""

    def __init__(self):
        self.added = []

    @workflow.run
    async def run(self, hops: int) -> list[int]:
        if hops:
            spawn(gate, f"hop {hops}")
            workflow.continue_as_new(hops - 1)
        await gate("last")
        return self.added

    @workflow.signal
    def add(self, number: int) -> None:
        self.added.append(number)

    @workflow.update
    def change(self) -> None:
        pass

    @workflow.query
    def read(self) -> None:
        pass


async def test_a_signal_that_is_held_for_a_later_run_is_seen_once(runner, counts):
    async with runner.running(HoldsSignals, 2, workflow_runner=LIGHT_RUNNER) as handle:
        for hop in (2, 1):
            await runner.seen(f"hop {hop}")
            await handle.signal(HoldsSignals.add, hop)
            runner.open(f"hop {hop}")
        await runner.seen("last")
        await handle.execute_update(HoldsSignals.change)
        await handle.query(HoldsSignals.read)
        runner.open("last")
        assert await runner.result(handle) == [2, 1]
    assert {key: n for key, n in counts.of_the_user().items() if "activity" not in key[0]} == {
        ("handle_signal", "add"): 2,
        ("handle_update_handler", "change"): 1,
        ("handle_query", "read"): 1,
        ("continue_as_new", None): 2,
    }
