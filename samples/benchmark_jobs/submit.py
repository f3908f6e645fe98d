"""Running jobs from a script."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress

from temporalio.client import Client, WorkflowFailureError, WorkflowHandle
from temporalio.service import RPCError
from temporalio.worker import Worker

from temporal_threads import ThreadsPlugin

from .job import Compare
from .model import Job, Pair
from .report import Summary, summarize

# Shared, so that the jobs of a script that was killed are finished by the next.
TASK_QUEUE = "benchmark-jobs"

Handle = WorkflowHandle[Compare, list[Pair]]


async def run_jobs(client: Client, jobs: Sequence[Job]) -> tuple[list[Summary], dict[str, str]]:
    """Give the summaries, and why each other job failed. A cancel frees the bots first."""
    handles: list[Handle] = []
    async with Worker(
        client, task_queue=TASK_QUEUE, workflows=[Compare], plugins=[ThreadsPlugin()]
    ):
        try:
            for job in jobs:
                name = f"benchmark-{job.name[:100]}-{uuid.uuid4().hex[:8]}"
                handles.append(
                    await client.start_workflow(Compare.run, job, id=name, task_queue=TASK_QUEUE)
                )
            return await collect(jobs, handles)
        except asyncio.CancelledError:
            await asyncio.gather(*map(cancel, handles))
            raise


async def collect(
    jobs: Sequence[Job], handles: Sequence[Handle]
) -> tuple[list[Summary], dict[str, str]]:
    summaries, failures = [], {}
    for job, handle in zip(jobs, handles, strict=True):
        try:
            summaries.append(summarize(job.name, await handle.result()))
        except WorkflowFailureError as failure:
            cause: BaseException = failure
            while cause.__cause__ is not None:
                cause = cause.__cause__
            failures[job.name] = str(cause)
    return summaries, failures


async def cancel(handle: Handle) -> None:
    with suppress(RPCError, WorkflowFailureError):
        await handle.cancel()
        await handle.result()
