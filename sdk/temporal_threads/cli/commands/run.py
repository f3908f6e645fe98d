"""``temporal-threads run``: serve a module, run one workflow, print its result."""

import asyncio
import contextlib
import dataclasses
import inspect
import json
import sys
import uuid
from typing import Annotated, Any

import typer
from temporalio import activity
from temporalio.client import WorkflowFailureError, WorkflowHandle
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from temporal_threads import compat
from temporal_threads.cli import options, output
from temporal_threads.cli.connection import Connection, Session
from temporal_threads.cli.definitions import (
    Definitions,
    choose_workflow,
    find_definitions,
    run_signature,
)
from temporal_threads.cli.errors import CommandError, UsageError, remote_error
from temporal_threads.cli.logs import show_logs
from temporal_threads.cli.modules import load_module, split_target
from temporal_threads.cli.process.signals import run_until_signal
from temporal_threads.cli.progress import showing_progress
from temporal_threads.cli.serving import serving
from temporal_threads.cli.stuck_workflows import StuckWorkflowDetector


@options.connects()
def run(
    connection: Connection,
    target: Annotated[
        str,
        typer.Argument(
            metavar="FILE_OR_MODULE[:WORKFLOW]",
            help="A Python file or a dotted module name. WORKFLOW is a class name or a workflow "
            "type, and is needed only if the module has several workflows.",
        ),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="JSON",
            help="One JSON value for each workflow argument. A string needs its double quotes.",
        ),
    ] = None,
    workflow_id: Annotated[
        str | None,
        typer.Option(
            "--id",
            metavar="ID",
            help="The workflow ID. Default: the class name and a random suffix.",
        ),
    ] = None,
    task_queue: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The task queue to serve and run on. Default: a new one for this run alone.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Serve a module, run its workflow and print the result.

    The command uses the configured server, or else a local one, or else starts a throwaway server
    in memory. A string result is printed as it is, None is not printed, and any other result is
    printed as JSON.

    The exit status is 1 if the workflow fails or is stuck. It is stuck if a workflow task fails
    twice in a row, or an activity is not registered. A stuck workflow is terminated, unless you
    gave --task-queue. The first Ctrl-C cancels the workflow, the second terminates it, and the
    third quits without waiting for activities.

    With --json, the output is one line with `workflow_id`, `run_id`, `status` and any `result` or
    `error`. The status is `completed`, `failed`, `stuck` or `interrupted`. Whatever your code
    prints then goes to stderr.
    """
    _refuse_options([target, *(arguments or [])])
    show_logs(brief=True)
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        source, name = split_target(target)
        module = load_module(source)
        workflow = choose_workflow(module, name)
        unique = uuid.uuid4().hex[:12]
        invocation = _RunInvocation(
            definitions=find_definitions([module]),
            workflow_type=str(compat.workflow_type(workflow)),
            arguments=parse_arguments(workflow, arguments or []),
            workflow_id=workflow_id or f"{workflow.__name__}-{unique}",
            task_queue=task_queue or f"temporal-threads-run-{unique}",
            queue_is_shared=bool(task_queue),
            as_json=as_json,
        )
        raise typer.Exit(run_until_signal(invocation.run(connection), patience=2))


def parse_arguments(workflow: type, texts: list[str]) -> list[object]:
    """Decode one JSON value for each parameter of the workflow's run method."""
    values = []
    for number, text in enumerate(texts, 1):
        try:
            values.append(json.loads(text))
        except ValueError as error:
            raise UsageError(
                f"argument {number} is not JSON ({error}): "
                f"""a string needs its double quotes, as in '"text"'"""
            ) from None
    signature = run_signature(workflow)
    try:
        bound = signature.bind(*values)
    except TypeError as error:
        names = ", ".join(
            str(each.replace(annotation=inspect.Parameter.empty))
            for each in signature.parameters.values()
        )
        raise UsageError(f"{workflow.__name__} takes ({names}): {error}") from None
    if values:
        # If a workflow gets fewer arguments than it has parameters, temporalio ignores the type
        # hints of all of them, so the defaults are sent too.
        bound.apply_defaults()
    return list(bound.args)


def _refuse_options(words: list[str]) -> None:
    """Refuse unknown options, which typer lets through for the sake of negative numbers."""
    for word in words:
        if word.startswith("-") and not word[1:2].isdigit():
            raise UsageError(f"No such option: {word}")


@activity.defn(name="temporal-threads-run-placeholder")
async def _placeholder() -> None:
    """Make a worker with no activities poll for them, so that a call to a missing one fails."""


@dataclasses.dataclass(frozen=True)
class _RunInvocation:
    """One use of ``run``, with its options resolved: what to serve, and which workflow to start."""

    definitions: Definitions
    workflow_type: str
    arguments: list[object]
    workflow_id: str
    task_queue: str
    queue_is_shared: bool
    as_json: bool

    async def run(self, connection: Connection) -> None:
        definitions = self.definitions
        # On a shared queue, other workers may have the activities, and this worker would take
        # their tasks if it polled for activities.
        if not definitions.activities and not self.queue_is_shared:
            definitions = dataclasses.replace(definitions, activities=[_placeholder])
        async with connection.open(throwaway=True) as session:
            output.note(f"Using {session}", "dim")
            detector = StuckWorkflowDetector(session.client, self.workflow_id, self.task_queue)
            with detector.counting_logged_failures():
                async with serving(session.client, definitions, self.task_queue):
                    handle = await self._start(session)
                    output.note(f"Running {self.workflow_type} as {self.workflow_id}", "dim")
                    await self._await_and_report(session, handle, detector)

    async def _start(self, session: Session) -> WorkflowHandle[Any, Any]:
        try:
            return await session.client.start_workflow(
                self.workflow_type,
                args=self.arguments,
                id=self.workflow_id,
                task_queue=self.task_queue,
            )
        except WorkflowAlreadyStartedError:
            raise CommandError(
                f"workflow {self.workflow_id} is already running: choose another --id"
            ) from None

    async def _await_and_report(
        self, session: Session, handle: WorkflowHandle[Any, Any], detector: StuckWorkflowDetector
    ) -> None:
        try:
            async with showing_progress(session.client, handle.id):
                result = await _result(session, handle, detector)
        except WorkflowFailureError as failure:
            error = remote_error(f"{self.workflow_type} failed", failure.cause)
            self._report(handle, "failed", error=str(error))
            raise error from failure
        except CommandError as stuck:
            self._report(handle, "stuck", error=str(stuck))
            if self.queue_is_shared:
                output.note(f"{handle.id} stays open: a fixed worker on its queue resumes it.")
            else:
                await _terminate(handle, "stuck, and nothing else serves its task queue")
            raise
        except asyncio.CancelledError:
            self._report(handle, "interrupted")
            await _cancel(session, handle, detector)
            raise
        if self.as_json:
            self._report(handle, "completed", result=result)
        elif isinstance(result, str):
            output.answer(result)
        elif result is not None:
            output.answer_json(result)

    def _report(self, handle: WorkflowHandle[Any, Any], status: str, **details: object) -> None:
        if self.as_json:
            ids = {"workflow_id": handle.id, "run_id": handle.first_execution_run_id}
            output.answer_json({**ids, "status": status, **details})


async def _result(
    session: Session, handle: WorkflowHandle[Any, Any], detector: StuckWorkflowDetector
) -> object:
    """Return the workflow's result. Raise as soon as it is stuck or its throwaway server exits."""
    tasks = [asyncio.create_task(handle.result()), asyncio.create_task(detector.watch())]
    if session.server is not None:
        tasks.append(asyncio.create_task(session.server.watch()))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()


async def _cancel(
    session: Session, handle: WorkflowHandle[Any, Any], detector: StuckWorkflowDetector
) -> None:
    """Cancel the workflow and wait for it. Terminate it if it is stuck, or on another Ctrl-C."""
    output.note(f"Cancelling {handle.id}. Repeat Ctrl-C to terminate it.")
    try:
        await handle.cancel()
        await _result(session, handle, detector)
    except WorkflowFailureError:
        pass
    except (asyncio.CancelledError, CommandError):
        await _terminate(handle, "interrupted")


async def _terminate(handle: WorkflowHandle[Any, Any], why: str) -> None:
    try:
        await handle.terminate(reason=f"temporal-threads run: {why}")
    except RPCError as error:
        output.note(f"Could not terminate {handle.id}: {error.message}")
