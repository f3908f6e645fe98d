"""Runs the run method and handlers as threads, and tells activities and children their caller."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

from google.protobuf.message import Message
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.worker import (
    ContinueAsNewInput,
    ExecuteWorkflowInput,
    HandleSignalInput,
    HandleUpdateInput,
    StartActivityInput,
    StartChildWorkflowInput,
    StartLocalActivityInput,
    WorkflowInboundInterceptor,
    WorkflowOutboundInterceptor,
)

from temporal_threads import compat
from temporal_threads.proto.threads_pb2 import Caller, Pause, VariableReply, VariableRequest
from temporal_threads.runtime import wire
from temporal_threads.runtime.interceptor import amended, run_being_set_up
from temporal_threads.runtime.run import PLACE, Run, current_run
from temporal_threads.threads.child.link import PAUSE_SIGNAL, PauseListener, failure_for_parent
from temporal_threads.threads.failures import find_bug, qualified_name
from temporal_threads.threads.tree import ENTRYPOINT, THREAD_HEADER, ThreadNode, Tree, look_here
from temporal_threads.variables.client import REPLY_SIGNAL, REQUEST_SIGNAL, VariableClient
from temporal_threads.variables.server import VariableServer

T = TypeVar("T")
M = TypeVar("M", bound=Message)


class ThreadsInbound(WorkflowInboundInterceptor):
    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        run = self._run = run_being_set_up()
        self._tree = run.part(Tree)
        _listen(REQUEST_SIGNAL, VariableRequest, 2, lambda: run.part(VariableServer).on_request)
        _listen(REPLY_SIGNAL, VariableReply, 2, lambda: run.part(VariableClient).on_reply)
        _listen(PAUSE_SIGNAL, Pause, 1, lambda: run.part(PauseListener))
        super().init(_ThreadsOutbound(outbound, run))

    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
        tree, top = self._tree, self._tree.top
        top.scope.strand.on_workflow_cancel = top.note_cancel
        if tree.start is None:
            tree.failure_types = [*map(qualified_name, compat.failure_exception_types(input.type))]
            return await self._run_as(top, super().execute_workflow, input)
        current_run()
        try:
            return await self._run_as(top, super().execute_workflow, input)
        except Exception as error:
            if not self._run.alive() or find_bug(error, tree.failure_types):
                raise
            failure = failure_for_parent(tree, error)
        raise failure

    async def handle_signal(self, input: HandleSignalInput) -> None:
        handler: ThreadNode[None] = ThreadNode(self._tree, input.signal, ())
        try:
            await self._run_as(handler, super().handle_signal, input)
        except asyncio.CancelledError:
            # temporalio would end the whole workflow on it, ahead of the entrypoint's clean-up.
            if not handler.cancel_requested:
                raise
            workflow.logger.warning("The handler of signal %r was cancelled", input.signal)

    async def handle_update_handler(self, input: HandleUpdateInput) -> Any:
        handler: ThreadNode[Any] = ThreadNode(self._tree, input.update, ())
        return await self._run_as(handler, super().handle_update_handler, input)

    async def _run_as(
        self, thread: ThreadNode[T], call: Callable[[Any], Awaitable[T]], input: Any
    ) -> T:
        """Run the code of one of temporalio's own tasks as ``thread``."""
        PLACE.set(thread.scope)
        thread.scope.strand.task = cast("asyncio.Task[Any]", asyncio.current_task())
        thread.scope.strand.in_handler = thread is not self._tree.top
        return await thread.scope.strand.drive(self._live(thread, call, input))

    async def _live(
        self, thread: ThreadNode[T], call: Callable[[Any], Awaitable[T]], input: Any
    ) -> T:
        run = self._run
        error: BaseException | None = None
        try:
            thread.result = await call(input)
        except BaseException as raised:
            if not run.used or thread.known_path is None or not run.alive():
                thread.scope.closed = True
                raise
            if bug := find_bug(raised, self._tree.failure_types):
                if bug is raised:
                    raise
                raise bug from bug.__cause__
            error = raised
        error = await thread.close(error)
        if isinstance(error, workflow.ContinueAsNewError):
            error = await _cancel_due(thread) or error
        thread.end(None if isinstance(error, workflow.ContinueAsNewError) else error, reported=True)
        if error is not None:
            raise error
        return thread.result


async def _cancel_due(thread: ThreadNode[Any]) -> BaseException | None:
    """At continue-as-new there is no next await for it to land at, and no next run would know."""
    strand = thread.scope.strand
    if strand.owed:
        return strand.deliver()
    if thread is thread.tree.top and compat.task_brings_cancel():
        try:
            # Once temporalio has applied it, it has landed already or does within a step.
            await (asyncio.Future() if workflow.cancellation_reason() is None else asyncio.sleep(0))
        except asyncio.CancelledError as cancel:
            return cancel
    return None


def _listen(
    name: str, kind: type[M], arity: int, receiver: Callable[[], Callable[..., None]]
) -> None:
    """Handle one of our own signals: a message, and perhaps a user's value after it."""

    def handle(args: Sequence[Any]) -> None:
        try:
            if len(args) != arity or not isinstance(args[0], RawValue):
                raise ValueError(f"expected {arity} arguments")
            message = wire.decode(args[0], kind)
        except ValueError as error:
            workflow.logger.warning("Ignored a malformed %r signal: %s", name, error)
            return
        receiver()(message, *(arg.payload for arg in args[1:]))

    workflow.set_signal_handler(name, compat.raw_signal_handler(handle, arity))


class _ThreadsOutbound(WorkflowOutboundInterceptor):
    def __init__(self, next: WorkflowOutboundInterceptor, run: Run) -> None:
        super().__init__(next)
        self._run = run

    def _with_caller(self, headers: Mapping[str, Payload]) -> Mapping[str, Payload]:
        caller = look_here(self._run).thread.info
        if caller == ENTRYPOINT:
            return headers
        sent = wire.encode(Caller(path=caller.path, name=caller.name))
        return {**headers, THREAD_HEADER: sent.payload}

    def start_activity(self, input: StartActivityInput) -> workflow.ActivityHandle[Any]:
        return super().start_activity(amended(input, headers=self._with_caller(input.headers)))

    def start_local_activity(self, input: StartLocalActivityInput) -> workflow.ActivityHandle[Any]:
        return super().start_local_activity(
            amended(input, headers=self._with_caller(input.headers))
        )

    async def start_child_workflow(
        self, input: StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        link = look_here(self._run).thread.link
        if link is None:
            return await super().start_child_workflow(input)
        link.starting()
        headers = {**input.headers, THREAD_HEADER: wire.encode(link.header()).payload}
        handle = await super().start_child_workflow(amended(input, headers=headers))
        link.started()
        return handle

    def continue_as_new(self, input: ContinueAsNewInput) -> NoReturn:
        run, tree = self._run, self._run.part(Tree)
        if run.used and (not tree.may_continue or run.running is not tree.top.scope.strand):
            raise RuntimeError(
                "only the entrypoint may continue as new, not a thread, handler or task: "
                "have this code return or set a flag, and continue from the run method"
            )
        super().continue_as_new(input)
