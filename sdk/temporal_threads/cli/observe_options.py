"""The options that ``tree`` and ``timeline`` share, and what the two commands make of them."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from temporalio.client import Client, WorkflowExecutionDescription
from typer import Option

from temporal_threads.cli.definitions import find_definitions
from temporal_threads.cli.errors import CommandError, UsageError
from temporal_threads.cli.modules import load_module
from temporal_threads.client.lookup import describe
from temporal_threads.observe.collect.queries import RunQuerier
from temporal_threads.observe.collect.replaying import ReplayingQuerier

RunId = Annotated[
    str | None, Option("--run-id", metavar="ID", help="The run to show. Default: the latest.")
]
ReplaySources = Annotated[
    list[str] | None,
    Option(
        "--replay",
        metavar="FILE_OR_MODULE",
        help="Replay the history on this code instead of asking a worker. May be repeated.",
    ),
]
Timeout = Annotated[
    float,
    Option(
        "--timeout",
        metavar="SECONDS",
        min=0.1,
        help="How long to wait for each answer from a worker.",
    ),
]
MaxWorkflows = Annotated[
    int,
    Option(
        "--max-workflows", metavar="N", min=0, max=100_000, help="The most child workflows to read."
    ),
]


def querier_for(sources: list[str] | None, timeout: float) -> Callable[[Client], RunQuerier]:
    """Return a factory for what answers the queries: the run's workers, or a local replay.

    A replay is used if ``--replay`` gave any ``sources``. They are imported here, so that a wrong
    one is reported before the command connects.
    """
    if not sources:
        return partial(RunQuerier, timeout=timeout)
    workflows = find_definitions([load_module(source) for source in sources]).workflows
    if not workflows:
        raise UsageError(f"there is no workflow in {', '.join(sources)}")
    return partial(ReplayingQuerier, timeout=timeout, workflows=workflows)


async def find_run(
    client: Client, workflow_id: str, run_id: str | None
) -> WorkflowExecutionDescription:
    """Describe that run, or by default the latest. Raise ``CommandError`` if there is none."""
    run = await describe(client, workflow_id, run_id or "")
    if run is None:
        which = f"run {run_id} of workflow" if run_id else "workflow"
        raise CommandError(f"namespace {client.namespace} has no {which} {workflow_id}")
    return run
