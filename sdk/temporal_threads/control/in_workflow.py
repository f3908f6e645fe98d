"""Checking operators' commands and carrying them out, in the workflow that has the thread.

A thread that runs as a child workflow is commanded in its parent's run, just as the parent's code
would cancel it there.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from temporal_threads.control.messages import COMMAND, CONTROL_QUERY, is_path, unpack_start
from temporal_threads.control.results import WrongResultError, read_result
from temporal_threads.locks.server.lock_workflow import LOCK_WORKFLOWS
from temporal_threads.locks.server.proxy_workflow import ProxyWorkflow
from temporal_threads.observe.grouping import path_key
from temporal_threads.observe.record.journal import headline
from temporal_threads.proto.control_pb2 import (
    CommandAnswer,
    ControlQuery,
    OperatorWaitReport,
    RescuePage,
    ThreadCommand,
)
from temporal_threads.runtime import wire
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.text import clip
from temporal_threads.threads.child.child_side import OPERATOR_WAIT, OperatorWaitReporter
from temporal_threads.threads.child.parent_side import ChildLinks
from temporal_threads.threads.steering import Verdict
from temporal_threads.threads.thread import ThreadStatus
from temporal_threads.threads.tree import AnyThread, LocalTree
from temporal_threads.threads.wording import named

_VERDICTS = {
    ThreadCommand.RETRY: Verdict.RETRY,
    ThreadCommand.SKIP: Verdict.SKIP,
    ThreadCommand.FAIL: Verdict.FAIL,
}
_PAGE_BYTES = 250_000


class _NotHereError(Exception):
    """This run will not carry out a command. ``answer`` says why, or which workflow may."""

    def __init__(self, answer: CommandAnswer) -> None:
        self.answer = answer


def _refusal(reason: str, message: str) -> _NotHereError:
    return _NotHereError(CommandAnswer(reason=reason, message=message))


class CommandReceiver:
    """Answers the control query, and handles the commands that one run gets."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tree = run.part(LocalTree)
        self._outcomes: dict[str, tuple[str, CommandAnswer]] = {}
        """The path and the outcome of each command by its ID. The limit on signals bounds it."""

    def listen(self) -> None:
        """Call this before any signal comes, or a user's dynamic handler would get a command."""

        def control(query: RawValue, value: RawValue) -> RawValue:
            return wire.encode(self._answer(wire.decode(query, ControlQuery), value.payload))

        workflow.set_query_handler(CONTROL_QUERY, control)
        COMMAND.listen(self._receive)
        OPERATOR_WAIT.listen(self._receive_report)

    def _receive_report(self, report: OperatorWaitReport) -> None:
        link = self._run.part(ChildLinks).at(report.path)
        if link and link.workflow_id == report.workflow_id and ReplayGate.COMMANDS.is_open():
            link.thread.steering.set_child_waits(report.waiting)

    def _answer(self, query: ControlQuery, value: Payload) -> CommandAnswer | RescuePage:
        if query.HasField("outcome_of"):
            return self._outcome_of(query.outcome_of)
        if query.HasField("rescues_after"):
            return self._rescues_after(query.rescues_after)
        try:
            thread = self._find(query.check.path)
            _prepare(query.check, thread, value)
        except _NotHereError as error:
            return error.answer
        answer = _accepted(thread)
        answer.arguments_from = _source_of_arguments(query.check, thread)
        return answer

    def _receive(self, command: ThreadCommand, value: Payload) -> None:
        if command.id in self._outcomes:
            return
        try:
            answer = self._carry_out(command, value)
        except _NotHereError as error:
            answer = error.answer
        self._outcomes[command.id] = command.path, answer

    def _carry_out(self, command: ThreadCommand, value: Payload) -> CommandAnswer:
        thread = self._find(command.path)
        act = _prepare(command, thread, value)
        if command.revision != _revision(thread):
            raise _refusal(
                "wrong_state",
                f"{named(thread.info)} changed while the command was on its way: look at it again",
            )
        if _source_of_arguments(command, thread) and unpack_start(value) is None:
            raise _refusal("no_arguments", f"the retry of {named(thread.info)} has no arguments")
        # No worker of the first release can have run a thread up to a rescue.
        if command.action not in _VERDICTS and not ReplayGate.COMMANDS.is_open():
            raise _refusal(
                "old_worker",
                "a worker with an older temporal-threads has ignored a command in this run, so "
                "its threads can no longer be paused or cancelled",
            )
        workflow.logger.info(
            "An operator's command for %s: %s",
            thread.info,
            ThreadCommand.Action.Name(command.action).lower(),
        )
        act()
        answer = _accepted(thread)
        thread.when_ended(lambda: setattr(answer, "status", thread.status))
        return answer

    def _outcome_of(self, command_id: str) -> CommandAnswer:
        path, stored = self._outcomes.get(command_id, ("", CommandAnswer()))
        answer = CommandAnswer()
        answer.CopyFrom(stored)
        if stored.status and (thread := self._nearest(path)).path == path and not thread.done():
            links = self._run.part(ChildLinks)
            below = (links.at(each.path) for each in (thread, *thread.descendants()))
            answer.status = thread.status
            answer.in_transit = self._run.part(OperatorWaitReporter).in_transit or any(
                link and link.pause_is_in_transit for link in below
            )
        return answer

    def _rescues_after(self, after: str) -> RescuePage:
        start = path_key(after) if after else ()
        page, room = RescuePage(), _PAGE_BYTES
        for thread in self._tree.top.descendants():
            if path_key(thread.path) <= start:
                continue
            if (error := thread.error_to_rescue) is not None:
                kind, message = headline(error)
                room -= page.threads.add(
                    path=thread.path, name=clip(thread.name), error_type=kind, message=message
                ).ByteSize()
            elif child_id := self._running_child_of(thread):
                page.child_workflow_ids.append(child_id)
                room -= len(child_id.encode())
            if room < 0:
                page.next_after = thread.path
                break
        return page

    def _find(self, path: str) -> AnyThread:
        """Give the live thread at ``path``, or raise ``_NotHereError``."""
        info, top = self._run.info, self._tree.top
        if not self._run.used or isinstance(workflow.instance(), (*LOCK_WORKFLOWS, ProxyWorkflow)):
            raise _refusal(
                "no_thread",
                f"workflow {info.workflow_id} has no threads to command: "
                + ("it belongs to a lock" if self._run.used else "it has not used the library"),
            )
        if not is_path(path) or not f"{path}.".startswith(f"{top.path}."):
            raise _refusal(
                "no_thread",
                f"workflow {info.workflow_id} is {named(top.info)} of workflow "
                f"{self._tree.root_workflow_id}, and has no thread {clip(path)}",
            )
        if path == top.path and self._tree.start is not None and info.parent is not None:
            raise _NotHereError(CommandAnswer(parent_workflow_id=info.parent.workflow_id))
        if top.done():
            raise _refusal("closed", f"workflow {info.workflow_id} is closing or continuing as new")
        thread = self._nearest(path)
        if thread.path == path:
            return thread
        if child_id := self._running_child_of(thread):
            raise _NotHereError(CommandAnswer(child_workflow_id=child_id))
        number = path_key(path)[len(path_key(thread.path))]
        if number <= thread.spawned:
            raise _refusal("ended", f"thread {thread.path}.{number} has ended")
        raise _refusal(
            "no_thread",
            f"there is no thread {clip(path)}: {named(thread.info)} has spawned "
            f"{thread.spawned or 'none'}",
        )

    def _nearest(self, path: str) -> AnyThread:
        """Give the live thread at ``path``, or else its nearest ancestor that is in this run."""
        thread = self._tree.top
        for number in path_key(path)[len(path_key(thread.path)) :]:
            if (child := thread.running_child(number)) is None:
                break
            thread = child
        return thread

    def _running_child_of(self, thread: AnyThread) -> str | None:
        link = self._run.part(ChildLinks).at(thread.path)
        return link.workflow_id if link and link.child_is_running else None


def _prepare(command: ThreadCommand, thread: AnyThread, value: Payload) -> Callable[[], None]:
    """Give what carries out ``command``, or raise if it does not apply. This changes nothing."""
    who, steering = named(thread.info), thread.steering
    awaits_rescue = thread.error_to_rescue is not None
    if verdict := _VERDICTS.get(command.action):
        if not awaits_rescue:
            raise _refusal("wrong_state", f"{who} does not await rescue: it is {thread.status}")
        if verdict is Verdict.RETRY:
            return partial(_retry, command, thread, value)
        assert steering.code is not None
        try:
            result = read_result(steering.code, value) if verdict is Verdict.SKIP else None
        except WrongResultError as error:
            raise _refusal("wrong_result", f"{who} {error}") from None
        return partial(steering.end_rescue, verdict, result)
    if command.action == ThreadCommand.PAUSE:
        if steering.paused:
            raise _refusal("wrong_state", f"{who} has been paused already")
        if awaits_rescue:
            raise _refusal("wrong_state", f"{who} awaits rescue: retry it, skip it or fail it")
        if thread.stopping:
            why = "has been cancelled" if thread.cancel_requested else "has failed"
            raise _refusal("wrong_state", f"{who} {why}, and its clean-up cannot be paused")
        return steering.pause
    if command.action == ThreadCommand.RESUME:
        if not steering.paused:
            raise _refusal("wrong_state", f"no operator has paused {who}: {_state_of(thread)}")
        return partial(steering.end_pause, "resumed")
    if command.action == ThreadCommand.CANCEL:
        if thread.cancel_requested:
            raise _refusal("wrong_state", f"{who} has been cancelled already, and has yet to end")
        return thread.cancel
    raise _refusal("old_worker", "the worker's temporal-threads does not know this command")


def _source_of_arguments(command: ThreadCommand, thread: AnyThread) -> str:
    """Give the child workflow whose last arguments ``command`` has to bring, if there is one."""
    link = thread.run.part(ChildLinks).at(thread.path)
    goes_on = command.action == ThreadCommand.RETRY and not command.from_start
    return link.workflow_id if goes_on and link and link.has_started else ""


def _retry(command: ThreadCommand, thread: AnyThread, value: Payload) -> None:
    if command.from_start:
        thread.steering.latest_start = None
    elif _source_of_arguments(command, thread):
        thread.steering.latest_start = unpack_start(value)
    thread.steering.end_rescue(Verdict.RETRY)


def _state_of(thread: AnyThread) -> str:
    if thread.status is not ThreadStatus.PAUSED:
        return f"it is {thread.status.replace('_', ' ')}"
    if above := next((each for each in thread.lineage() if each.paused_by_operator), None):
        return f"it is paused with {named(above.info)}, so resume that"
    return "it is paused by an interrupt, or with a thread above it"


def _revision(thread: AnyThread) -> str:
    """Give a tag for this thread in this state. It tells apart two that share a path by a reset."""
    return f"{thread.began_at:.6f} {thread.steering.changes} {clip(thread.name)}"


def _accepted(thread: AnyThread) -> CommandAnswer:
    return CommandAnswer(name=clip(thread.name), status=thread.status, revision=_revision(thread))
