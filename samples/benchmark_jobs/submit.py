"""Running jobs from a script."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.service import RPCError
from temporalio.worker import Worker

from temporal_threads import ThreadsPlugin

from .bisection import Bisect
from .job import Compare
from .membership import drain_silent_bot
from .model import Bisection, Job
from .report import Finding, Summary, conclude, summarize
from .search import Search

# Shared, so that the jobs of a script that was killed are finished by the next.
TASK_QUEUE = "benchmark-jobs"

Handle = WorkflowHandle[Any, Any]


@dataclass(frozen=True)
class Results:
    jobs: list[Summary] = field(default_factory=list)
    bisections: list[Finding] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """Why each of the others failed, by its name."""


def jobs_worker(client: Client) -> Worker:
    return Worker(
        client,
        task_queue=TASK_QUEUE,
        workflows=[Compare, Bisect],
        activities=[drain_silent_bot],
        plugins=[ThreadsPlugin()],
    )


async def run_jobs(client: Client, jobs: Sequence[Job | Bisection]) -> Results:
    """A cancel frees the bots first."""
    handles: list[Handle] = []
    async with jobs_worker(client):
        try:
            for job in jobs:
                handles.append(await start(client, job))
            return await collect(jobs, handles)
        except asyncio.CancelledError:
            await asyncio.gather(*map(cancel, handles))
            raise


async def start(client: Client, job: Job | Bisection) -> Handle:
    name = f"benchmark-{job.name[:100]}-{uuid.uuid4().hex[:8]}"
    if isinstance(job, Job):
        return await client.start_workflow(Compare.run, job, id=name, task_queue=TASK_QUEUE)
    arguments = [job, Search.among(len(job.builds), job.min_slowdown)]
    return await client.start_workflow(Bisect.run, args=arguments, id=name, task_queue=TASK_QUEUE)


async def collect(jobs: Sequence[Job | Bisection], handles: Sequence[Handle]) -> Results:
    results = Results()
    for job, handle in zip(jobs, handles, strict=True):
        try:
            if isinstance(job, Job):
                results.jobs.append(summarize(job.name, await handle.result()))
            else:
                results.bisections.append(conclude(job, await handle.result()))
        except WorkflowFailureError as failure:
            cause: BaseException = failure
            while cause.__cause__ is not None:
                cause = cause.__cause__
            results.failures[job.name] = str(cause)
    return results


async def cancel(handle: Handle) -> None:
    with suppress(RPCError, WorkflowFailureError):
        await handle.cancel()
        await handle.result()
