"""``ThreadControl``: commanding the threads of a workflow from outside it."""

from __future__ import annotations

import asyncio
import uuid
from dataclasses import dataclass

from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.common import RawValue
from temporalio.converter import WorkflowSerializationContext
from temporalio.service import RPCError

from temporal_threads.client.lookup import describe, is_missing_workflow, is_running
from temporal_threads.control.messages import COMMAND, is_path, pack_start
from temporal_threads.control.runs import CommandedRuns, has_continued, require_open
from temporal_threads.errors import ThreadCommandError, ThreadInfo
from temporal_threads.observe.grouping import path_key
from temporal_threads.proto.control_pb2 import (
    CommandAnswer,
    ControlQuery,
    RescuePage,
    ThreadCommand,
)
from temporal_threads.proto.threads_pb2 import ThreadStart
from temporal_threads.runtime import wire
from temporal_threads.runtime.carry_over import HEADER_PREFIX, MEMO_KEY
from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.threads.thread import ThreadStatus
from temporal_threads.threads.tree import ENTRYPOINT, THREAD_HEADER

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class CommandOutcome:
    """The result of a ``ThreadControl`` command that has been carried out."""

    thread: ThreadInfo
    """The thread that the command was for."""
    status: ThreadStatus
    """The thread's status just after the command."""


@dataclass(frozen=True)
class FailedThread:
    """A thread that awaits rescue, as ``ThreadControl.awaiting_rescue`` lists it."""

    path: str
    """The thread's path, to pass to ``retry``, ``skip`` or ``fail``."""
    name: str
    """The thread's name."""
    error_type: str
    """The type of the error that the thread failed with."""
    message: str
    """The message of that error."""


class ThreadControl:
    """Sends an operator's commands to a workflow's threads, from a script, test or activity.

    A command names a thread by its path, such as ``"0.2.1"``, and reaches it in either placement
    and at any depth. A worker checks the command by a query before it is sent as a signal, so
    whoever may query and signal a workflow may command its threads.

    Each command returns once the workflow has carried it out, or raises ``ThreadCommandError``. A
    malformed path raises ``ValueError``.

    The entrypoint's children are numbered from 1 again in each run. If the workflow continues as
    new during a command, a command for ``"0"`` follows it to the next run, and any other is
    refused.

    Args:
        client: A client with the workflow's payload converter and codec.
        workflow_id: The ID of the workflow.
        run_id: Refuse commands once this run has closed. By default they go to the latest run.
        timeout: How long to wait for each answer from a worker, as a ``timedelta`` or seconds.
    """

    def __init__(
        self, client: Client, workflow_id: str, *, run_id: str | None = None, timeout: Duration = 10
    ) -> None:
        self._client = client
        self._timeout = seconds(timeout, "timeout", positive=True)
        self._runs = CommandedRuns(client, workflow_id, run_id, self._timeout)

    async def pause(self, path: str) -> CommandOutcome:
        """Pause the thread and its descendants until ``resume``, as an interrupt would.

        Their activities, timers and lease deadlines go on, and their interrupt handlers wait. A
        paused thread that is still ``pending`` lets others take their turns. Neither the thread nor
        its ancestors continue as new during the pause. A cancel ends the pause, and the workflow
        then logs a warning.
        """
        return await self._command(ThreadCommand.PAUSE, path)

    async def resume(self, path: str) -> CommandOutcome:
        """End the thread's pause. An interrupt, or an ancestor's pause, may still hold it."""
        return await self._command(ThreadCommand.RESUME, path)

    async def cancel(self, path: str) -> CommandOutcome:
        """Cancel the thread, as ``Thread.cancel`` does. For ``"0"``, cancel the workflow."""
        return await self._command(ThreadCommand.CANCEL, path)

    async def retry(self, path: str, *, from_start: bool = False) -> CommandOutcome:
        """Call the function of a thread that awaits rescue again, from the top.

        The function declares its variables anew, and if it fails again, the thread awaits rescue
        again. A child workflow gets a new run under the same ID.

        Args:
            path: The thread's path.
            from_start: Use the arguments of the spawn. By default, a thread that has continued as
                new gets the arguments and carried variables that it last continued with. A child
                workflow needs this option once its last run has passed the namespace's retention.
        """
        return await self._command(ThreadCommand.RETRY, path, from_start=from_start)

    async def skip(self, path: str, result: object = None) -> CommandOutcome:
        """Have a thread that awaits rescue complete with ``result``.

        The result must be of the function's return type, as the payload converter reads it.
        Otherwise the command is refused, and the thread keeps waiting.
        """
        return await self._command(ThreadCommand.SKIP, path, result)

    async def fail(self, path: str) -> CommandOutcome:
        """Let a thread that awaits rescue fail with its error."""
        return await self._command(ThreadCommand.FAIL, path)

    async def awaiting_rescue(self) -> list[FailedThread]:
        """Return every thread that awaits rescue, in child workflows too, ordered by path."""
        found = await self._rescues_in(await self._runs.root())
        return sorted(found, key=lambda thread: path_key(thread.path))

    async def _command(
        self,
        action: ThreadCommand.Action,
        path: str,
        result: object = None,
        *,
        from_start: bool = False,
    ) -> CommandOutcome:
        if not isinstance(path, str) or not is_path(path):
            raise ValueError(f"a thread's path is such as '0.2.1', not {path!r}")
        root = await self._runs.root()
        deadline = asyncio.get_running_loop().time() + self._timeout
        while True:
            command = ThreadCommand(
                id=uuid.uuid4().hex, action=action, path=path, from_start=from_start
            )
            try:
                answer = await self._carry_out(root, command, result)
            except ThreadCommandError as error:
                if error.reason != "closed" or asyncio.get_running_loop().time() > deadline:
                    raise
                # Some run on the way may only have continued as new.
                await asyncio.sleep(_POLL_SECONDS)
                earlier, root = root, await self._runs.root()
                if not _means_same_thread(path, earlier, root):
                    raise
            else:
                return CommandOutcome(ThreadInfo.at(path, answer.name), ThreadStatus(answer.status))

    async def _carry_out(
        self, root: WorkflowExecutionDescription, command: ThreadCommand, value: object
    ) -> CommandAnswer:
        run, checked = await self._check(root, command, value)
        if command.action == ThreadCommand.CANCEL and command.path == ENTRYPOINT.path:
            await self._cancel_workflow(run)
            return CommandAnswer(name=checked.name, status=ThreadStatus.RUNNING)
        if checked.arguments_from:
            value = await self._last_arguments(run, checked.arguments_from, command.path)
        command.revision = checked.revision
        return await self._deliver(run, command, value)

    async def _check(
        self, run: WorkflowExecutionDescription, command: ThreadCommand, result: object
    ) -> tuple[WorkflowExecutionDescription, CommandAnswer]:
        """Find the run that has the thread, from ``run`` on, and have it check the command."""
        while True:
            await self._runs.require_support(run)
            answer = await self._runs.ask(run, ControlQuery(check=command), CommandAnswer, result)
            if answer.reason:
                raise ThreadCommandError(answer.message, reason=answer.reason)
            if answer.child_workflow_id:
                related = await self._runs.child_of(run, answer.child_workflow_id)
            elif answer.parent_workflow_id:
                related = await self._runs.latest(answer.parent_workflow_id)
            else:
                return run, answer
            # A later run may have given the same ID to another child, but not while this is open.
            require_open(await describe(self._client, run.id, run.run_id) or run)
            if related is None or not is_running(related):
                raise ThreadCommandError(f"thread {command.path} has ended", reason="ended")
            run = related

    async def _cancel_workflow(self, run: WorkflowExecutionDescription) -> None:
        """Cancel the entrypoint through the server, as only then can a run end as cancelled."""
        try:
            await self._client.get_workflow_handle(run.id, run_id=run.run_id).cancel()
        except RPCError as error:
            if not is_missing_workflow(error):
                raise
            raise _just_closed(run) from None
        # The server reports success for a run that has closed, so look whether it came in time.
        now = await describe(self._client, run.id, run.run_id)
        if has_continued(now) and not _was_asked_to_cancel(now):
            raise _just_closed(run)

    async def _last_arguments(
        self, parent: WorkflowExecutionDescription, workflow_id: str, path: str
    ) -> RawValue:
        """Read what a failed child's last run started with, which its parent never sees."""
        if child := await self._runs.child_of(parent, workflow_id):
            handle = self._client.get_workflow_handle(child.id, run_id=child.run_id)
            event = await anext(handle.fetch_history_events(page_size=1))
            started = event.workflow_execution_started_event_attributes
            thread = wire.header(started.header.fields, THREAD_HEADER, ThreadStart)
            if thread is not None and thread.path == path:
                context = WorkflowSerializationContext(self._client.namespace, child.id)
                converter = self._client.data_converter.with_context(context)
                payloads, memo = started.input.payloads, started.memo.fields
                args = await converter.decode(payloads, [RawValue] * len(payloads))
                if MEMO_KEY not in memo:
                    copy = started.header.fields.get(HEADER_PREFIX + MEMO_KEY)
                    return pack_start(args, None if copy is None else RawValue(copy))
                return pack_start(args, *await converter.decode([memo[MEMO_KEY]], [RawValue]))
        raise ThreadCommandError(
            f"the last run of thread {path} is no longer on the server as workflow {workflow_id}, "
            "so its arguments are not known: retry it from the start (--from-start on the command "
            "line), skip it or fail it",
            reason="no_arguments",
        )

    async def _deliver(
        self, run: WorkflowExecutionDescription, command: ThreadCommand, value: object
    ) -> CommandAnswer:
        """Send a command to that very run, and give its outcome."""
        handle = self._client.get_workflow_handle(run.id, run_id=run.run_id)
        try:
            await handle.signal(COMMAND.name, args=[wire.encode(command, clear=True), value])
        except RPCError as error:
            if not is_missing_workflow(error):
                raise
            raise _just_closed(run) from None
        try:
            answer = await self._outcome(run, command.id)
        except (ThreadCommandError, RPCError) as error:
            raise ThreadCommandError(
                f"the command was sent, but its outcome is not known, as {error}. It takes effect "
                "when a worker gets it, unless the thread has changed by then",
                reason="unconfirmed",
            ) from None
        if answer.reason:
            raise ThreadCommandError(answer.message, reason=answer.reason)
        return answer

    async def _outcome(self, run: WorkflowExecutionDescription, command_id: str) -> CommandAnswer:
        deadline = asyncio.get_running_loop().time() + self._timeout
        while True:
            answer = await self._runs.ask(run, ControlQuery(outcome_of=command_id), CommandAnswer)
            late = asyncio.get_running_loop().time() > deadline
            if answer.reason or (answer.status and (late or not answer.in_transit)):
                return answer
            if late:
                raise ThreadCommandError(
                    f"workflow {run.id} has not handled it within {self._timeout:g} s",
                    reason="no_answer",
                )
            await asyncio.sleep(_POLL_SECONDS)

    async def _rescues_in(self, run: WorkflowExecutionDescription) -> list[FailedThread]:
        await self._runs.require_support(run)
        pages = [await self._runs.ask(run, ControlQuery(rescues_after=""), RescuePage)]
        while after := pages[-1].next_after:
            pages.append(await self._runs.ask(run, ControlQuery(rescues_after=after), RescuePage))

        async def in_child(workflow_id: str) -> list[FailedThread]:
            child = await self._runs.child_of(run, workflow_id)
            return await self._rescues_in(child) if child and is_running(child) else []

        below = await asyncio.gather(
            *(in_child(each) for page in pages for each in page.child_workflow_ids)
        )
        own = (each for page in pages for each in page.threads)
        return [
            *(FailedThread(each.path, each.name, each.error_type, each.message) for each in own),
            *(each for found in below for each in found),
        ]


def _means_same_thread(
    path: str, earlier: WorkflowExecutionDescription, later: WorkflowExecutionDescription
) -> bool:
    """Whether ``path`` names one thread in both runs. Only the entrypoint is in a later one too."""
    same_chain = earlier.raw_info.first_run_id == later.raw_info.first_run_id
    return earlier.run_id == later.run_id or (same_chain and path == ENTRYPOINT.path)


def _was_asked_to_cancel(run: WorkflowExecutionDescription | None) -> bool:
    return run is not None and run.raw_description.workflow_extended_info.cancel_requested


def _just_closed(run: WorkflowExecutionDescription) -> ThreadCommandError:
    return ThreadCommandError(
        f"workflow {run.id} closed or continued as new just before the command came",
        reason="closed",
    )
