"""Spans and metrics. With the cache off, every workflow task replays all before it."""

import operator
from collections import Counter

import pytest
from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    Channel,
    ChildWorkflow,
    FailedItem,
    LockLostError,
    LockTimeoutError,
    ThreadFailedError,
    Variable,
    for_each,
    map_reduce,
    per_item,
    spawn,
    thread,
)
from temporal_threads.locks.protocol import REVOKE_SIGNAL, encode
from temporal_threads.locks.status.query import query_state
from temporal_threads.proto.locks_pb2 import Revoke
from tests.sabotage import failing_tasks
from tests.support import MINUTE, ProgramRunner, forever, gate, mutex, note, until

with workflow.unsafe.imports_passed_through():
    from opentelemetry import metrics, trace
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from temporalio.contrib.opentelemetry import (
        OpenTelemetryInterceptor,
        TracingInterceptor,
        create_tracer_provider,
    )

SECRET = Variable("secret", str)


@pytest.fixture
def provider():
    return create_tracer_provider(shutdown_on_exit=False)


@pytest.fixture
def spans(monkeypatch, provider):
    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    # The public setter works once in a process.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


def lineages(spans):
    """Each span's name after those of its ancestors. One whose parent is missing raises."""
    by_id = {span.context.span_id: span for span in spans}
    assert len(by_id) == len(spans)

    def lineage(span):
        above = f"{lineage(by_id[span.parent.span_id])} > " if span.parent else ""
        return above + span.name.removeprefix("thread ")

    return sorted(map(lineage, spans))


async def locks():
    async with mutex().lock("bot", 600):
        await note("locked")


async def leaks():
    await note("about to fail")
    raise ApplicationError(f"it is {await SECRET.get()}", type="Leak")


@thread
async def remote() -> None:
    await note("remote")
    await spawn(locks)


@workflow.defn
class Traced:
    @workflow.run
    async def run(self) -> None:
        SECRET.declare("hunter2")
        await note("begins")
        await spawn(remote, placement=ChildWorkflow())
        with trace.get_tracer("user").start_as_current_span("mine"):
            failing = spawn(leaks)
        with pytest.raises(ThreadFailedError):
            await failing

    @workflow.signal
    async def handler(self) -> None:
        await spawn(note, "handled")


async def test_spans_are_parented_across_workflows_and_exported_once(spans, replaying_runner):
    async with replaying_runner.worker(Traced):
        await replaying_runner.result(await replaying_runner.start(Traced, start_signal="handler"))
    await replaying_runner.temporal.replay()
    ours = [span for span in spans() if span.name != "mine"]
    (mine,) = [span for span in spans() if span.name == "mine"]
    assert lineages([span for span in ours if span.name != "thread leaks"]) == [
        "entrypoint",
        "entrypoint > handler",
        "entrypoint > handler > note",
        "entrypoint > remote",
        "entrypoint > remote > locks",
        "entrypoint > remote > locks > lock hold",
        "entrypoint > remote > locks > lock wait",
    ]
    by_name = {span.name: span for span in ours}
    failed, hold = by_name["thread leaks"], by_name["lock hold"]
    assert failed.parent.span_id == mine.context.span_id
    assert [span for span in ours if not span.status.is_ok] == [failed]
    assert failed.attributes["error.type"] == "Leak"
    assert hold.attributes["temporal_threads.lock.resource"] == "bot"
    assert hold.attributes["temporal_threads.thread.path"].count(".") == 2
    assert hold.start_time < hold.end_time
    assert "hunter2" not in "".join(span.to_json() for span in spans())
    for history in await replaying_runner.temporal.histories():
        assert not any(b"hunter2" in e.user_metadata.SerializeToString() for e in history.events)


@thread
async def delegates() -> None:
    await spawn(remote, placement=ChildWorkflow())
    await note("back")


@pytest.mark.parametrize(
    "temporal_options", [{"interceptors": [OpenTelemetryInterceptor(True)]}], ids=[""]
)
async def test_temporals_own_spans_nest_with_ours(spans, temporal):
    await ProgramRunner(temporal, cache=False).run(delegates)
    trace_id = next(s for s in spans() if s.name == "thread entrypoint").context.trace_id
    found = lineages([span for span in spans() if span.context.trace_id == trace_id])
    top = "StartWorkflow:delegates > RunWorkflow:delegates > entrypoint"
    inner = f"{top} > remote > StartChildWorkflow:remote > RunWorkflow:remote > locks"
    activity = "StartActivity:note > RunActivity:note"
    assert {f"{top} > {activity}", f"{inner} > lock hold", f"{inner} > {activity}"} <= set(found)


@pytest.mark.parametrize("provider", [TracerProvider(shutdown_on_exit=False)], ids=[""])
@pytest.mark.parametrize("temporal_options", [{"interceptors": [TracingInterceptor()]}], ids=[""])
async def test_a_plain_provider_also_gets_each_span_once_and_in_one_trace(spans, temporal):
    await ProgramRunner(temporal, cache=False).run(delegates)
    ours = [span for span in spans() if span.instrumentation_scope.name == "temporal_threads"]
    assert Counter(span.name for span in ours) == Counter(
        ["thread entrypoint", "thread remote", "thread locks", "lock wait", "lock hold"]
    )
    assert len({span.context.trace_id for span in ours}) == 1


@workflow.defn
class Untouched:
    @workflow.run
    async def run(self) -> None:
        await note("plain")


async def test_a_workflow_that_never_calls_the_library_has_no_spans(spans, runner):
    await runner.run(Untouched)
    assert (runner.trace, spans()) == (["plain"], ())


async def test_with_tracing_off_no_header_is_sent_and_the_history_replays_with_it_on(
    runner, request
):
    await runner.run(delegates)
    assert all("threads-trace" not in h.to_json() for h in await runner.temporal.histories())
    spans = request.getfixturevalue("spans")
    await runner.temporal.replay()
    assert spans() == ()


@per_item
async def halve(n: int) -> int:
    if n % 10 == 9:
        raise ApplicationError("odd one", non_retryable=True)
    return n // 2


@thread
async def measured() -> None:
    async def is_turned_away():
        await held.receive()
        assert await mutex().try_lock("bot", 600) is None
        with pytest.raises(LockTimeoutError):
            await mutex().lock("bot", 600, wait_timeout=0.01)

    # Spawned outside any lease, where asking would be refused as a deadlock.
    held = Channel()

    async def queues_when_held():
        await held.receive()
        await mutex().lock("bot", 600)

    turned_away = spawn(is_turned_away)
    lease = await mutex().lock("bot", 600)
    await held.send(None)
    await turned_away
    await lease.unlock()
    waiter = spawn(queues_when_held)
    with pytest.raises(LockLostError):
        async with mutex().lock("bot", 600, grace=0):
            await held.send(None)
            await note("revoke it")
            await forever()
    await waiter
    await for_each(halve, range(30), tolerated_failures=None, start_to_close_timeout=MINUTE)


async def test_metrics_count_each_event_once(monkeypatch, temporal):
    reader, runner = InMemoryMetricReader(), ProgramRunner(temporal, cache=False)
    provider = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", provider)
    async with runner.running(measured, activities=[halve.activity]) as handle:
        await runner.seen("revoke it")
        lock_id = f"mutex:{temporal.task_queue}:bot"

        async def has_a_waiter():
            return (await query_state(runner.client, lock_id)).waiters

        await until(has_a_waiter)
        await runner.client.get_workflow_handle(lock_id).signal(REVOKE_SIGNAL, encode(Revoke()))
        await runner.result(handle)
    await temporal.replay()
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {
        (m.name.removeprefix("temporal_threads."), p.attributes.get("temporal_threads.outcome")): p
        for m in scope.metrics
        for p in m.data.data_points
    }
    queue = points.pop(("lock.queue.length", None))
    assert (queue.min, queue.max) == (0, 1)
    assert dict(queue.attributes) == {
        "temporal_threads.lock.kind": "mutex",
        "temporal_threads.lock.namespace": temporal.task_queue,
    }
    assert {key: getattr(p, "count", None) or p.value for key, p in points.items()} == {
        ("lock.wait.duration", "granted"): 3,
        ("lock.wait.duration", "busy"): 1,
        ("lock.wait.duration", "timed_out"): 1,
        ("lock.hold.duration", "released"): 2,
        ("lock.hold.duration", "lost"): 1,
        ("lock.leases.lost", None): 1,
        ("fan_out.items", "succeeded"): 27,
        ("fan_out.items", "failed"): 3,
    }
    assert points["lock.wait.duration", "timed_out"].sum >= 0.01


@thread
async def halves() -> None:
    await for_each(halve, range(5), batch_size=5, start_to_close_timeout=MINUTE)


async def test_a_workflow_task_that_is_repeated_counts_nothing_again(monkeypatch, runner):
    reader, failed = InMemoryMetricReader(), []
    provider = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", provider)

    async def at_the_first_result(workflow_id, kinds):
        if "resolve_activity" in kinds and not failed:
            failed.append(workflow_id)
            return True

    with failing_tasks(at_the_first_result):
        await runner.run(halves, activities=[halve.activity])
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    (items,) = scope.metrics
    assert failed
    assert sum(point.value for point in items.data.data_points) == 5


@thread
async def document(n: int) -> None:
    if n == 0:
        await gate("slow")
    if n % 10 == 1:
        raise ApplicationError("unreadable", non_retryable=True)
    if n == 29:
        await note("last")


@per_item(combine=operator.add)
async def size(n: int) -> int:
    return n


@activity.defn
async def dead_letters(failures: list[FailedItem[int]]) -> None:
    pass


@thread
async def pipeline() -> None:
    placement = ChildWorkflow()
    await for_each(document, range(30), placement=placement, concurrency=3, on_failed=dead_letters)
    await map_reduce(size, range(100), batch_size=10, start_to_close_timeout=MINUTE)


@pytest.mark.slow
async def test_a_pipeline_that_hands_over_has_each_item_once_in_spans_and_metrics(
    monkeypatch, spans, low_limits_runner
):
    reader, runner = InMemoryMetricReader(), low_limits_runner
    provider = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", provider)
    async with runner.running(pipeline, activities=[size.activity, dead_letters]) as handle:
        await runner.seen("last")
        runner.open("slow")
        await runner.result(handle)
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    (items,) = scope.metrics
    assert {tuple(p.attributes.values()): p.value for p in items.data.data_points if p.value} == {
        ("document", "succeeded"): 27,
        ("document", "failed"): 3,
        ("size", "succeeded"): 100,
    }
    found = Counter(lineages(spans()))
    assert found["entrypoint > document > document-continued > document"]
    items = [n for each, n in found.items() if each.endswith(" > document") and each.count(">") > 1]
    assert sum(items) == 30
