"""A span for each thread, lock wait and lock hold.

Replay starts every span again, so that it can be a parent, but only a span that ends outside
replay is ended, and so exported. Spans carry names, IDs and error types: never a value, nor an
error's message, which may quote one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Link, Span, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from temporalio import workflow
from temporalio.api.common.v1 import Payload

from temporal_threads.observe.record.journal import headline
from temporal_threads.proto.observe_pb2 import TraceContext
from temporal_threads.runtime import wire
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.text import clip
from temporal_threads.threads.thread import ThreadStatus
from temporal_threads.threads.tree import AnyThread, LocalTree

TRACE_HEADER = "temporal-threads-trace"

_W3C = TraceContextTextMapPropagator()

Attributes = Mapping[str, str | int]


def is_on() -> bool:
    """Whether the process has set up a tracer provider."""
    provider = trace.get_tracer_provider()
    return not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)


class Tracing:
    """The open spans of one run, each under a key: its thread, or its lock wait or hold."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tree = run.part(LocalTree)
        self._tracer = trace.get_tracer("temporal_threads")
        self._spans: dict[object, Span] = {}
        self._ambient: dict[AnyThread, Span] = {}
        """The span that was current when the run method or a handler began. They become threads
        midway, where their own span cannot be made current, so this one stands in for it."""

    def run_began(self) -> None:
        top, current = self._tree.top, trace.get_current_span()
        if self._tree.start is not None:
            own = self._span_of(top)
            # Temporal's own spans, if any, lead from the thread's span to the current one.
            if own.get_span_context().trace_id == current.get_span_context().trace_id:
                return
            if own.get_span_context().is_valid:
                context.attach(trace.set_span_in_context(current := own))
        self._ambient[top] = current

    def thread_began(self, thread: AnyThread) -> None:
        assert thread.parent is not None
        if not thread.is_handler:
            span = self._start_thread(thread, self._parent_in(thread.parent))
            context.attach(trace.set_span_in_context(span))
            return
        current = self._ambient[thread] = trace.get_current_span()
        sender = current.get_span_context()
        links = [Link(sender)] if sender.is_valid else []
        self._start_thread(thread, self._span_of(thread.parent), links=links)

    def thread_ended(self, thread: AnyThread) -> None:
        # The span of a child-workflow thread is its parent's to end.
        if thread is self._tree.top and (self._tree.start is not None or not self._run.used):
            return
        self._span_of(thread)
        self._ambient.pop(thread, None)
        error = thread.error if thread.status is ThreadStatus.FAILED else None
        attributes = {"temporal_threads.thread.status": thread.status.value}
        self.end(thread, attributes, None if error is None else headline(error)[0])

    def begin(self, key: object, name: str, thread: AnyThread, attributes: Attributes) -> None:
        self._start(key, name, thread, self._parent_in(thread), attributes)

    def end(self, key: object, attributes: Attributes, error_type: str | None) -> None:
        span = self._spans.pop(key, None)
        if span is None or workflow.unsafe.is_replaying():
            return
        span.set_attributes(attributes)
        if error_type is not None:
            span.set_attribute("error.type", error_type)
            span.set_status(StatusCode.ERROR)
        span.end()

    @contextmanager
    def within(self, thread: AnyThread) -> Iterator[None]:
        """Make the thread's span current during a command, for the interceptors that trace it."""
        token = context.attach(trace.set_span_in_context(self._parent_in(thread)))
        try:
            yield
        except GeneratorExit:
            # The coroutine is being collected in another context, where the token is not valid.
            raise
        except BaseException:
            context.detach(token)
            raise
        context.detach(token)

    def header(self) -> dict[str, Payload]:
        """Give the header that carries the current span to a child-workflow thread."""
        fields: dict[str, str] = {}
        _W3C.inject(fields)
        # This header is not clear, as it holds the user's baggage. Only workflows read it.
        return {TRACE_HEADER: wire.encode(TraceContext(fields=fields)).payload}

    def _parent_in(self, thread: AnyThread) -> Span:
        """Give the thread's span, unless the user has opened one inside it."""
        current = trace.get_current_span()
        if current is self._ambient.get(thread) or not current.get_span_context().is_valid:
            return self._span_of(thread)
        return current

    def _span_of(self, thread: AnyThread) -> Span:
        top = self._tree.top
        if thread is top and top not in self._spans and not (top.done() and self._tree.start):
            self._begin_top(top)
        return self._spans.get(thread, trace.INVALID_SPAN)

    def _begin_top(self, top: AnyThread) -> None:
        """Start the top thread's span. This is put off, so that an unused run has no spans."""
        if self._tree.start is None:
            parent = self._ambient.get(top, trace.INVALID_SPAN)
            self._start_thread(top, parent, start_time=round(top.began_at * 1e9))
        else:
            sent = wire.header(self._run.info.headers, TRACE_HEADER, TraceContext)
            fields = dict(sent.fields) if sent else {}
            self._spans[top] = trace.get_current_span(_W3C.extract(fields, context.Context()))

    def _start_thread(self, thread: AnyThread, parent: Span, **options: Any) -> Span:
        child = (
            {"temporal_threads.thread.workflow_id": thread.workflow_id}
            if thread.child_workflow_id
            else {}
        )
        return self._start(thread, f"thread {clip(thread.name)}", thread, parent, child, **options)

    def _start(
        self,
        key: object,
        name: str,
        thread: AnyThread,
        parent: Span,
        attributes: Attributes,
        **options: Any,
    ) -> Span:
        if workflow.unsafe.is_replaying():
            options.setdefault("start_time", workflow.time_ns())
        span = self._spans[key] = self._tracer.start_span(
            name,
            trace.set_span_in_context(parent),
            attributes={
                # These two have the names that temporalio's own spans give them.
                "temporalWorkflowID": self._run.info.workflow_id,
                "temporalRunID": self._run.info.run_id,
                "temporal_threads.thread.path": thread.path,
                "temporal_threads.thread.name": clip(thread.name),
                **attributes,
            },
            **options,
        )
        return span
