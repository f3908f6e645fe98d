"""Installing the observers and the two queries in a workflow run."""

from __future__ import annotations

from temporalio import workflow
from temporalio.common import RawValue

from temporal_threads.fanout.workflow.observer import FanOutObserver
from temporal_threads.locks.in_workflow.observer import LeaseObserver
from temporal_threads.locks.server.observer import TableObserver
from temporal_threads.observe.record import snapshot, tracing
from temporal_threads.observe.record.commands import CommandRecorder
from temporal_threads.observe.record.lock_table import TableRecorder
from temporal_threads.observe.record.recorder import FanOutRecorder, LeaseRecorder, ThreadRecorder
from temporal_threads.proto.observe_pb2 import TreeRequest
from temporal_threads.runtime import wire
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import LocalTree

_WHOLE_TREE = wire.encode(TreeRequest())


def start_recording(run: Run) -> CommandRecorder:
    """Observe ``run`` from now on. Gives what the interceptor is to call for each command."""
    spans = tracing.Tracing(run) if tracing.is_on() else None
    run.part(LocalTree).observe_with(ThreadRecorder(run, spans))
    run.replace_part(LeaseObserver, LeaseRecorder(run, spans))
    run.replace_part(TableObserver, TableRecorder(run))
    run.replace_part(FanOutObserver, FanOutRecorder(run))

    def tree(request: RawValue = _WHOLE_TREE) -> RawValue:
        return wire.encode(snapshot.tree(run, wire.decode(request, TreeRequest)))

    def journal() -> RawValue:
        return wire.encode(snapshot.journal(run))

    workflow.set_query_handler(snapshot.TREE_QUERY, tree)
    workflow.set_query_handler(snapshot.JOURNAL_QUERY, journal)
    return CommandRecorder(run, spans)
