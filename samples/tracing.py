"""OpenTelemetry spans and metrics for threads, locks and a fan-out. Needs opentelemetry-sdk.

temporal-threads run samples/tracing.py --client samples/tracing.py:connect
"""

import asyncio
import atexit
from datetime import timedelta
from typing import Any

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from temporal_threads import (
    ChildWorkflow,
    Mutex,
    ThreadFailedError,
    for_each,
    per_item,
    spawn,
    thread,
    wait_all,
)

with workflow.unsafe.imports_passed_through():
    from opentelemetry import metrics, trace
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import HistogramDataPoint, InMemoryMetricReader
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from temporalio.contrib.opentelemetry import OpenTelemetryPlugin, create_tracer_provider

MINUTE = timedelta(minutes=1)


@activity.defn
async def measure(benchmark: str) -> None:
    await asyncio.sleep(0.3)
    if benchmark == "teleport":
        expected = ApplicationErrorCategory.BENIGN
        raise ApplicationError("it is not installed", non_retryable=True, category=expected)


@per_item
async def upload(report: int) -> None:
    await asyncio.sleep(0.01)


@thread
async def run_benchmark(benchmark: str, bot: str) -> None:
    async with Mutex("nightly").lock(bot, unlock_timeout=MINUTE):
        await workflow.execute_activity(measure, benchmark, start_to_close_timeout=MINUTE)


@workflow.defn
class Nightly:
    @workflow.run
    async def run(self) -> str:
        await wait_all(
            spawn(run_benchmark, "render", "bot-1", name="render"),
            spawn(run_benchmark, "startup", "bot-1", name="startup"),
            spawn(run_benchmark, "scroll", "bot-1", name="scroll", placement=ChildWorkflow()),
        )
        try:
            await spawn(run_benchmark, "teleport", "bot-2", name="teleport")
        except ThreadFailedError:
            workflow.logger.info("Going on without teleport")
        report = await for_each(upload, range(20), start_to_close_timeout=MINUTE)
        return f"uploaded {report.succeeded} reports"


async def connect(**options: Any) -> Client:
    """A real set-up differs only in its exporters, such as OTLP's."""
    spans, reader = InMemorySpanExporter(), InMemoryMetricReader()
    # This provider gives a span the same ID on every replay, so its children keep their parent.
    provider = create_tracer_provider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(provider)
    metrics.set_meter_provider(MeterProvider([reader], shutdown_on_exit=False))
    atexit.register(print_metrics, reader)
    atexit.register(lambda: print_spans(list(spans.get_finished_spans())))
    return await Client.connect(**options, plugins=[OpenTelemetryPlugin()])


def place(span: ReadableSpan) -> tuple[str, int]:
    return str((span.attributes or {})["temporal_threads.thread.path"]), span.start_time or 0


def print_spans(spans: list[ReadableSpan], parent: int | None = None, indent: str = "") -> None:
    children = [span for span in spans if (span.parent and span.parent.span_id) == parent]
    for span in sorted(children, key=place):
        took = ((span.end_time or 0) - (span.start_time or 0)) / 1e6
        print(f"{indent + span.name:<24} {took:6.0f} ms{'' if span.status.is_ok else '  failed'}")
        print_spans(spans, span.context.span_id, indent + "  ")


def print_metrics(reader: InMemoryMetricReader) -> None:
    data = reader.get_metrics_data()
    for resource in data.resource_metrics if data else ():
        for metric in (each for scope in resource.scope_metrics for each in scope.metrics):
            for point in metric.data.data_points:
                labels = ", ".join(map(str, (point.attributes or {}).values()))
                if isinstance(point, HistogramDataPoint):
                    print(f"{metric.name} ({labels}): {point.count} times, at most {point.max:.2g}")
                else:
                    print(f"{metric.name} ({labels}): {getattr(point, 'value', None)}")
