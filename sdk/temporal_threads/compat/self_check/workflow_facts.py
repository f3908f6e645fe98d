"""The facts about how temporalio runs workflows, each with its trial."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import exceptions, workflow
from temporalio.common import RawValue
from temporalio.converter import PayloadConverter
from temporalio.worker import HandleSignalInput

from temporal_threads.compat import (
    activities,
    definitions,
    event_loop,
    interceptors,
    patches,
    signals,
    tasks,
)
from temporal_threads.compat.self_check.fact import Fact, expect
from temporal_threads.compat.self_check.stand_ins import (
    EVICT,
    NAME,
    START,
    EmptyWorkflow,
    TaskFailedError,
    TrialWorkflow,
)

_RESET: dict[str, Any] = {"update_random_seed": {"randomness_seed": 1}}
_CANCEL: dict[str, Any] = {"cancel_workflow": {}}


def _signal(*values: object) -> dict[str, Any]:
    payloads = PayloadConverter.default.to_payloads(values)
    return {"signal_workflow": {"signal_name": NAME, "input": payloads, "originating_event_id": 1}}


async def _until_signalled() -> None:
    signalled = asyncio.Event()
    workflow.set_signal_handler(NAME, lambda: signalled.set())
    await signalled.wait()


def _run_is_its_loop() -> None:
    loops: list[object] = []

    async def body() -> None:
        loops.extend([event_loop.workflow_loop(), asyncio.get_running_loop()])

    with TrialWorkflow(body, at_init=lambda: loops.append(event_loop.workflow_loop())) as run:
        run.activate(START)
    expect([loop is loops[-1] for loop in loops], [True] * 3)
    expect(event_loop.workflow_loop(), None)


def _eviction_shows() -> None:
    seen = []

    async def waits() -> None:
        try:
            await asyncio.Future()
        finally:
            seen.append(event_loop.evicting())

    async def body() -> None:
        workflow.set_query_handler(NAME, lambda: seen.append(event_loop.evicting()))
        seen.append(event_loop.evicting())
        await _until_signalled()
        seen.append(event_loop.evicting())
        await asyncio.wait([asyncio.create_task(waits())])

    with TrialWorkflow(body) as run:
        expect(run.activate(START, replaying=True), [])
        run.activate({"query_workflow": {"query_type": NAME}}, replaying=True)
        run.activate(_signal())
        run.activate(EVICT)
        expect(seen, [False, False, False, True])


def _condition_fails_task() -> None:
    async def body() -> None:
        event_loop.fail_workflow_task(RuntimeError(NAME))
        await asyncio.Future()

    failure = None
    with TrialWorkflow(body) as run:
        try:
            run.activate(START)
        except TaskFailedError as error:
            failure = str(error)
    expect(failure, NAME)


def _condition_waits_for_idle_loop() -> None:
    seen = []

    async def busy() -> None:
        for _ in range(20):
            await asyncio.sleep(0)

    async def body() -> None:
        for _ in range(2):
            task = asyncio.create_task(busy())
            await event_loop.loop_idle()
            seen.append(task.done())
            await _until_signalled()

    with TrialWorkflow(body) as run:
        run.activate(START)
        expect(seen, [True])
        run.activate(_signal())
        expect(seen, [True, True])


def _reset_shows_first() -> None:
    seen: list[str] = []

    async def body() -> None:
        event_loop.on_reset(lambda: seen.append("reset"))
        await _until_signalled()
        seen.append("woken")
        event_loop.on_reset(lambda: seen.append("reset, for a late listener"))
        await asyncio.Future()

    with TrialWorkflow(body) as run:
        run.activate(START)
        run.activate(_signal(), _RESET)
    expect(seen, ["reset", "woken", "reset, for a late listener"])


def _cancel_shows_early() -> None:
    seen = []

    async def body() -> None:
        workflow.set_signal_handler(NAME, lambda: seen.append(event_loop.task_brings_cancel()))
        await asyncio.Future()

    with TrialWorkflow(body) as run:
        run.activate(START)
        run.activate(_signal())
        run.activate(_signal(), _CANCEL)
    expect(seen, [False, True])


def _continue_as_new_is_amended() -> None:
    async def body() -> None:
        try:
            workflow.continue_as_new("first")
        except workflow.ContinueAsNewError as error:
            expect(list(event_loop.continue_as_new_request(error).args), ["first"])
            event_loop.amend_continue_as_new(error, lambda input: replace(input, args=["second"]))
            raise

    with TrialWorkflow(body) as run:
        commands = run.activate(START)
    sent = [
        arg.data for each in commands for arg in each.continue_as_new_workflow_execution.arguments
    ]
    expect(sent, [b'"second"'])


def _signal_is_delivered_from_inside() -> None:
    handled: list[object] = []
    intercepted: list[object] = []
    payloads = PayloadConverter.default.to_payloads([7])

    def dynamic(name: str, args: Sequence[RawValue]) -> None:
        handled.append((name, list(args)))

    async def body() -> None:
        workflow.set_dynamic_signal_handler(dynamic)
        signals.deliver_signal(NAME, payloads, {})
        await asyncio.Future()

    def at_signal(args: Sequence[object]) -> None:
        intercepted.extend(signals.dynamic_handler_values(args))

    with TrialWorkflow(body, at_signal=at_signal) as run:
        run.activate(START)
    values = [RawValue(payloads[0])]
    expect((handled, intercepted), ([(NAME, values)], values))


def _raw_handler_takes_anything() -> None:
    seen: list[Sequence[object]] = []

    async def body() -> None:
        workflow.set_signal_handler(NAME, definitions.raw_signal_handler(seen.append, 1))
        expect(definitions.has_raw_signal_handler(NAME), True)
        await asyncio.Future()

    with TrialWorkflow(body) as run:
        run.activate(START)
        run.activate(_signal(), _signal(1), _signal(1, 2))
    expect([[type(arg) for arg in args] for args in seen], [[], [RawValue], [int, int]])


def _new_tasks_are_seen() -> None:
    seen: list[bool] = []

    async def own_task() -> object:
        return asyncio.current_task()

    async def body() -> None:
        created: list[object] = []
        tasks.on_task_created(asyncio.get_running_loop(), created.append)
        made = [await asyncio.create_task(own_task()), *await asyncio.gather(own_task())]
        seen.extend(task in created for task in made)

    with TrialWorkflow(body) as run:
        run.activate(START)
    expect(seen, [True, True])


def _denied_patches_are_remembered() -> None:
    seen: list[bool] = []

    async def body() -> None:
        workflow.patched("denied")
        await _until_signalled()
        workflow.patched("taken")
        loop = asyncio.get_running_loop()
        seen.extend(patches.patch_was_denied(loop, id) for id in ("denied", "taken", "not asked"))
        seen.append(workflow.patched("denied"))

    with TrialWorkflow(body) as run:
        run.activate(START, replaying=True)
        run.activate(_signal())
    expect(seen, [True, False, False, False])


def _timers_are_intercepted() -> None:
    seen = []

    def intercept(start: Callable[[str], object], summary: str | None, delay: float) -> Any:
        seen.append(delay)
        return start(NAME)

    async def body() -> None:
        event_loop.intercept_timers(asyncio.get_running_loop(), intercept)
        never = workflow.wait_condition(lambda: False, timeout=3)
        await asyncio.gather(asyncio.sleep(1), workflow.sleep(2, summary=NAME), never)

    with TrialWorkflow(body) as run:
        commands = run.activate(START)
    started = [each.start_timer.start_to_fire_timeout.seconds for each in commands]
    expect((seen, started), ([1, 2, 3], [1, 2, 3]))


def _replayed_timeout_is_wrapped() -> None:
    seen: list[type] = []

    async def body() -> None:
        activities.wrap_replayed_timeouts(asyncio.get_running_loop())
        try:
            await workflow.execute_activity(NAME, start_to_close_timeout=timedelta(seconds=1))
        except exceptions.FailureError as error:
            seen.extend([type(error), type(error.cause)])

    result: Any = {"failed": {"failure": {"timeout_failure_info": {}}}}
    with TrialWorkflow(body) as run:
        run.activate(START)
        run.activate({"resolve_activity": {"seq": 1, "result": result}})
    expect(seen, [exceptions.ActivityError, exceptions.TimeoutError])


def _signals_are_screened() -> None:
    seen: list[object] = []

    async def admit(input: HandleSignalInput) -> bool:
        return list(input.args) == ["admitted"]

    async def body() -> None:
        workflow.set_signal_handler(NAME, lambda value: None)
        await asyncio.Future()

    def screen() -> None:
        interceptors.screen_signals(event_loop.workflow_loop(), admit)

    with TrialWorkflow(body, at_init=screen, at_signal=seen.extend) as run:
        run.activate(START)
        run.activate(_signal("held"), _signal("admitted"))
    expect(seen, ["admitted"])


def _operation_has_a_task() -> None:
    operations: list[asyncio.Task[Any]] = []

    async def body() -> None:
        client = workflow.create_nexus_client(service=NAME, endpoint=NAME)
        operations.append(activities.task_of_operation(await client.start_operation(NAME, None)))
        await asyncio.Future()

    result = {"completed": PayloadConverter.default.to_payload(None)}
    with TrialWorkflow(body) as run:
        run.activate(START)
        run.activate({"resolve_nexus_operation_start": {"seq": 1, "operation_token": NAME}})
        expect([task.done() for task in operations], [False])
        run.activate({"resolve_nexus_operation": {"seq": 1, "result": result}})
        expect([task.done() for task in operations], [True])


def _update_handlers_are_listed() -> None:
    seen: list[bool] = []

    async def body() -> None:
        seen.append(definitions.takes_updates())
        workflow.set_update_handler(NAME, lambda: None)
        seen.append(definitions.takes_updates())

    with TrialWorkflow(body) as run:
        run.activate(START)
    expect(seen, [False, True])


def _class_keeps_its_definition() -> None:
    expect(definitions.workflow_type(EmptyWorkflow), NAME)
    expect(list(definitions.failure_exception_types(EmptyWorkflow)), [ZeroDivisionError])


FACTS = (
    Fact("a workflow's class keeps its definition", _class_keeps_its_definition),
    Fact("a workflow's _Runtime is its event loop", _run_is_its_loop),
    Fact("eviction cancels every task, and can be told from running", _eviction_shows),
    Fact("a condition that raises fails the workflow task", _condition_fails_task),
    Fact("conditions are checked once the loop is idle", _condition_waits_for_idle_loop),
    Fact("_run_once(jobs=) shows a reset before workflow code runs", _reset_shows_first),
    Fact("_run_once(jobs=) shows a cancel that comes with a signal", _cancel_shows_early),
    Fact("a continue-as-new's _input can be amended once raised", _continue_as_new_is_amended),
    Fact("_apply_signal_workflow delivers a signal", _signal_is_delivered_from_inside),
    Fact("a signal handler can take any arguments undecoded", _raw_handler_takes_anything),
    Fact("_updates has a workflow's update handlers", _update_handlers_are_listed),
    Fact("a workflow's tasks come from its loop's create_task", _new_tasks_are_seen),
    Fact("_patches_memoized keeps the patches that were denied", _denied_patches_are_remembered),
    Fact("every timer starts through _timer_impl", _timers_are_intercepted),
    Fact("an activity's outcome passes _apply_resolve_activity", _replayed_timeout_is_wrapped),
    Fact("a signal meets _inbound before any other interceptor", _signals_are_screened),
    Fact("a Nexus operation's _task ends with the operation", _operation_has_a_task),
)
