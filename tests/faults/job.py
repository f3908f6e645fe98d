"""The workflow that plays rounds, with each of the ways to start work under a lease."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import partial

from temporalio import activity, workflow
from temporalio.client import WorkflowUpdateStage
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, ChildWorkflowError

from temporal_threads import (
    ChildWorkflow,
    LockLostError,
    LockTimeoutError,
    continue_as_new,
    parallel_map,
    spawn,
    thread,
)
from tests.faults import section, ways
from tests.faults.workload import GRACE, HEARTBEAT_TIMEOUT, SHORT_LEASE, Round

_ACTIVITIES = {
    ways.LOCAL: section.append,
    ways.HEARTBEATING: section.append,
    ways.PLAIN: section.append,
    ways.BLOCKING: section.append_blocking,
    ways.SUBPROCESS: section.append_blocking,
    ways.TO_THREAD: section.append_in_thread,
    ways.BATCH: section.append_item,
}
_FAN_OUT_ITEMS = 3

KEPT, REPLACED, EXPIRED, LOST = "kept", "replaced", "expired", "lost"
"""What can become of a lease that is carried to the next run."""


@dataclass
class Progress:
    """A job's argument and its result, which one run hands to the next."""

    rounds: list[Round]
    played: int = 0
    sections: list[str | None] = field(default_factory=list)
    """Those that ended under a valid lease."""
    carried_token: int = 0
    """That of the present round's lease, if the previous run has handed it over."""
    hand_overs: list[str] = field(default_factory=list)
    """What became of each carried lease."""


@workflow.defn
class Job:
    """Plays its rounds in turn."""

    def __init__(self) -> None:
        self._handled: set[str] = set()
        self._bare_tasks: list[asyncio.Task] = []
        self._lease = None

    @workflow.run
    async def run(self, progress: Progress) -> Progress:
        sections = progress.sections
        for self._round in progress.rounds[progress.played :]:
            way, holder = self._round.way, f"{workflow.info().workflow_id}/{progress.played}"
            holding = self._holding(holder, progress)
            work = self._gather if way.task == ways.GATHER else _start
            # Work fails if its worker is cut off or dies often enough, or a child is terminated.
            with suppress(ActivityError, ApplicationError, ChildWorkflowError):
                sections.append(await self._round.play(holder, holding, partial(work, way)))
            if workflow.cancellation_reason() is not None:
                raise asyncio.CancelledError
            # Nothing but the library keeps these from starting work now that the lease has ended.
            await asyncio.gather(*self._bare_tasks, return_exceptions=True)
            self._bare_tasks.clear()
            progress.played, progress.carried_token = progress.played + 1, 0
        return progress

    def _holding(self, holder, progress):
        match self._round.way.hold:
            case ways.FROM_HANDLER:
                return self._held_by_handlers(holder)
            case ways.CARRIED:
                return (self._claiming if progress.carried_token else self._handing_over)(progress)
        return self._round.holding()

    @asynccontextmanager
    async def _handing_over(self, progress):
        async with self._round.ask(None) as lease:
            yield lease
            carried = replace(progress, carried_token=lease.token)
            if workflow.random().random() < 0.5:
                workflow.continue_as_new(carried)
            await continue_as_new(lambda: [carried])

    @asynccontextmanager
    async def _claiming(self, progress):
        # Some leases stay unclaimed until the lock's host has looked at their holders.
        if pause := workflow.random().choices([0, 0.1, 1.5], [12, 3, 1])[0]:
            await workflow.sleep(pause)
        outcome = REPLACED
        try:
            async with self._round.ask(None) as lease:
                if lease.token == progress.carried_token:
                    outcome = KEPT
                yield lease
        except LockLostError:
            outcome = EXPIRED if self._round.unlock_timeout == SHORT_LEASE else LOST
            raise
        finally:
            progress.hand_overs.append(outcome)

    async def _gather(self, way, fields):
        """One branch has two steps. The other mostly fails, which ``gather`` raises at once."""
        delay = workflow.random().choice([None, 0.01, 0.1, 0.3])

        async def two_steps():
            await _start(way, fields)
            await workflow.sleep(0.3)
            return await _start(way, fields)

        async def fail():
            if delay is not None:
                await workflow.sleep(delay)
                raise ApplicationError("the other branch failed")

        self._bare_tasks = [asyncio.create_task(two_steps()), asyncio.create_task(fail())]
        return (await asyncio.gather(*self._bare_tasks))[0]

    @asynccontextmanager
    async def _held_by_handlers(self, holder):
        await self._have_handled("take", holder)
        if self._lease is None:
            raise LockTimeoutError("the handler got no lease", resource=self._round.name)
        try:
            yield self._lease
        finally:
            await self._have_handled("give_back", holder)

    async def _have_handled(self, update, holder):
        update_id = f"{holder}/{update}"
        await workflow.execute_activity(
            send_update, args=[update, update_id], start_to_close_timeout=timedelta(seconds=GRACE)
        )
        await workflow.wait_condition(
            lambda: update_id in self._handled and workflow.all_handlers_finished()
        )

    @workflow.update
    async def take(self) -> None:
        self._lease = None
        with suppress(LockTimeoutError):
            self._lease = await self._round.ask(None)
        self._handled.add(workflow.current_update_info().id)

    @workflow.update
    async def give_back(self) -> None:
        try:
            await self._lease.unlock()
        finally:
            self._handled.add(workflow.current_update_info().id)


@activity.defn
async def send_update(name: str, update_id: str) -> None:
    """Update the activity's own workflow, which cannot do that itself."""
    info = activity.info()
    job = activity.client().get_workflow_handle(info.workflow_id, run_id=info.workflow_run_id)
    await job.start_update(name, id=update_id, wait_for_stage=WorkflowUpdateStage.ACCEPTED)


async def _start(way, fields):
    fields = {**fields, **asdict(way), "workflow_id": workflow.info().workflow_id}
    match way.start:
        case ways.THREAD:
            return await spawn(step, fields)
        case ways.CHILD:
            return await workflow.execute_child_workflow(Step.run, fields)
        case ways.CHILD_THREAD:
            return await spawn(step, fields, placement=ChildWorkflow())
        case ways.FAN_OUT:
            options = {**_options(way.via), **({"batch_size": 2} if way.via == ways.BATCH else {})}
            items = [fields] * _FAN_OUT_ITEMS
            return (await parallel_map(_ACTIVITIES[way.via], items, concurrency=2, **options))[-1]
    return await step(fields)


@thread
async def step(fields: dict) -> str:
    via = fields["via"]
    execute = workflow.execute_local_activity if via == ways.LOCAL else workflow.execute_activity
    return await execute(_ACTIVITIES[via], fields, **_options(via))


@workflow.defn
class Step:
    """A plain child workflow, which never calls the library."""

    @workflow.run
    async def run(self, fields: dict) -> str:
        return await step(fields)


def _options(via):
    options = {
        "start_to_close_timeout": timedelta(seconds=5 * GRACE),
        "retry_policy": RetryPolicy(timedelta(milliseconds=100), maximum_attempts=3),
    }
    if seconds := {ways.HEARTBEATING: HEARTBEAT_TIMEOUT, ways.BATCH: GRACE}.get(via):
        options["heartbeat_timeout"] = timedelta(seconds=seconds)
    return options


WORKFLOWS = [Job, Step, step.workflow]
ACTIVITIES = [
    send_update,
    section.append,
    section.append_blocking,
    section.append_in_thread,
    section.append_item.activity,
]
