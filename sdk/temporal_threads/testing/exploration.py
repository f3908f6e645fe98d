"""Running a scenario under many orders of its activities."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from temporalio.client import WorkflowHandle

from temporal_threads.client import events
from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.testing import cleanup
from temporal_threads.testing.gate import Gate, Step
from temporal_threads.testing.harness import Harness, recorded_histories
from temporal_threads.testing.scheduler import Scheduler

# An activity occupies a slot while it waits at the gate, and one without a slot cannot be chosen.
_ACTIVITY_SLOTS = 1000


class Trial:
    """One run of a scenario, with one seed and with the worker's cache on or off.

    The seed decides the order of the activities of the workflows that the trial starts.
    """

    def __init__(
        self, harness: Harness, task_queue: str, scheduler: Scheduler, seed: int, cache: bool
    ) -> None:
        self.seed = seed
        """The seed. Pass ``seeds=[seed]`` to ``explore`` to repeat the trial."""
        self.cache = cache
        """Whether the worker caches workflows. If not, it replays one before each of its tasks."""
        self.task_queue = task_queue
        """The task queue of the trial's worker."""
        self.order: Sequence[Step] = scheduler.order
        """The activities that have been allowed to run so far, in order."""
        self._harness = harness
        self._scheduler = scheduler

    def __str__(self) -> str:
        return f"seed {self.seed} with the cache {'on' if self.cache else 'off'}"

    async def start(self, run: Any, *args: Any, **options: Any) -> WorkflowHandle[Any, Any]:
        """Start a workflow, as ``Harness.start`` does, on the trial's task queue.

        Workflows that are started one straight after another race each other.
        """
        with self._scheduler.starting_workflow():
            return await self._harness.start(run, *args, task_queue=self.task_queue, **options)

    async def run(self, run: Any, *args: Any, **options: Any) -> Any:
        """Start a workflow, and return its result."""
        return await (await self.start(run, *args, **options)).result()


class ExplorationFailed(AssertionError):
    """The scenario failed in ``trial``. The exception that it raised is the ``__cause__``."""

    def __init__(self, trial: Trial, error: BaseException) -> None:
        super().__init__(f"{type(error).__name__}: {error}\n{_report(trial)}")
        self.trial = trial
        """The trial that failed, with its seed and its order."""


async def explore(
    harness: Harness,
    scenario: Callable[[Trial], Awaitable[object]],
    workflows: Sequence[type],
    activities: Sequence[Callable[..., Any]] = (),
    *,
    seeds: int | Iterable[int] = 20,
    cache: bool | None = None,
    timeout: Duration = 60,
    patience: Duration = 5,
    **worker_options: Any,
) -> list[Trial]:
    """Run ``scenario`` for each seed, with the worker's cache on and then off.

    Every activity is held just before it runs. When no workflow has anything else to do, the seed
    picks one to go, so the activities' side effects are ordered as well as their results. Any
    number of later activities may overtake one that is held. When a trial ends, its workflows are
    terminated and the held activities never run. One that is already running stops only if it
    heartbeats.

    A seed repeats its order on any machine, across child workflows and locks, except in these
    cases:

    - Local activities, and activities on other task queues, are not held.
    - Timers run in real time. A timer of a second or less fires before the next activity goes,
      but a longer one, or a chain of them, races with the activities. An activity's timeouts also
      run while it is held.
    - Two workflows that ask for a lock with no activity in between race at the server. So does a
      signal that the scenario sends.
    - After ``patience``, other activities run beside a slow one. An activity that has not reached
      the worker, such as a retry that is backing off, is waited for 10 s, or for ``patience`` if
      that is longer.
    - A fan-out sizes its batches by the clock, unless you give it a ``batch_size``.

    Args:
        harness: The test's harness, such as the ``temporal`` fixture.
        scenario: An async function that takes a ``Trial``. It resets whatever its activities
            change, starts workflows with ``trial.start`` or ``trial.run``, and asserts.
        workflows: The workflows for the workers, which ``explore`` starts itself.
        activities: The activities for those workers.
        seeds: The number of seeds, counted from 0, or the seeds themselves.
        cache: True or False to try only with the cache on, or only with it off.
        timeout: How long a trial may take before it counts as hung.
        patience: How long an activity may run alone.
        **worker_options: Passed to each ``Worker``.

    Returns:
        Every trial, in the order in which they ran.

    Raises:
        ExplorationFailed: A trial raised, failed a workflow task or passed ``timeout``. No more
            trials are run.
        ValueError: There are no seeds.
        TypeError: ``worker_options`` has ``task_queue`` or ``max_cached_workflows``.
    """
    chosen = list(range(seeds) if isinstance(seeds, int) else seeds)
    if not chosen:
        raise ValueError("explore needs at least one seed; for seed 0 alone, pass seeds=[0]")
    if taken := {"task_queue", "max_cached_workflows"} & worker_options.keys():
        raise TypeError(f"explore sets {' and '.join(sorted(taken))} itself")
    timeout_seconds = seconds(timeout, "timeout", positive=True)
    patience_seconds = seconds(patience, "patience", positive=True)
    if not {"tuner", "activity_executor"} & worker_options.keys():
        worker_options.setdefault("max_concurrent_activities", _ACTIVITY_SLOTS)
    interceptors = worker_options.pop("interceptors", ())
    name = f"{harness.task_queue}-explore-{uuid.uuid4().hex[:6]}"
    queues = {on: f"{name}-{on}".lower() for on in (True, False) if cache in (None, on)}
    gate, trials = Gate(), []
    async with AsyncExitStack() as workers:
        for on, task_queue in queues.items():
            worker = harness.worker(
                workflows,
                activities,
                task_queue=task_queue,
                interceptors=[gate, *interceptors],
                **({} if on else {"max_cached_workflows": 0}),
                **worker_options,
            )
            await workers.enter_async_context(worker)
        for seed in chosen:
            for on, task_queue in queues.items():
                scheduler = Scheduler(
                    partial(recorded_histories, harness), gate, seed, patience_seconds
                )
                trials.append(Trial(harness, task_queue, scheduler, seed, on))
                await _run_trial(harness, scenario, trials[-1], scheduler, timeout_seconds)
    return trials


async def _run_trial(
    harness: Harness,
    scenario: Callable[[Trial], Awaitable[object]],
    trial: Trial,
    scheduler: Scheduler,
    timeout_seconds: float,
) -> None:
    """Run the scenario beside its scheduler, and then terminate the workflows that it left open."""
    scenario_task = asyncio.ensure_future(harness.unless_task_fails(scenario(trial)))
    scheduler_task = asyncio.ensure_future(scheduler.run())
    try:
        done, _ = await asyncio.wait(
            [scenario_task, scheduler_task],
            timeout=timeout_seconds,
            return_when=asyncio.FIRST_COMPLETED,
        )
    finally:
        scenario_task.cancel()
        scheduler_task.cancel()
        await asyncio.wait([scenario_task, scheduler_task])
        histories = await recorded_histories(harness)
        own = {
            run: history
            for run, history in histories.items()
            if events.start_of(history).task_queue.name == trial.task_queue
        }
        await cleanup.terminate(harness.client, own)
        scheduler.close()
    if scheduler_task in done:
        scheduler_task.result()
    error = (
        scenario_task.exception()
        if done
        else TimeoutError(f"it had not ended after {timeout_seconds:g} s")
    )
    if isinstance(error, Exception):
        raise ExplorationFailed(trial, error) from error
    if error is not None:
        # This is a BaseException such as pytest's skip or fail, which has to keep its class.
        error.add_note(_report(trial))
        raise error


def _report(trial: Trial) -> str:
    steps = [f"{number:>4}. {step}" for number, step in enumerate(trial.order, 1)]
    return "\n".join(
        [
            f"In {trial}, the activities ran in this order:",
            *(steps or ["      (none)"]),
            f"To run it again, pass seeds=[{trial.seed}].",
        ]
    )
