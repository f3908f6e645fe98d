"""Breaks each fact in temporalio, as a later version might, and expects the check to name it."""

import asyncio
import logging
import subprocess
import sys
import threading
import tomllib
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import temporalio
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.converter import AdvancedJSONEncoder, DefaultPayloadConverter
from temporalio.exceptions import ApplicationError
from temporalio.worker import (
    Replayer,
    Worker,
    WorkflowInstanceDetails,
    _activity,
    _workflow_instance,
)

from temporal_threads import Mutex, ThreadsPlugin, compat
from temporal_threads.compat.self_check import (
    activity_facts,
    check,
    plugin_facts,
    stand_ins,
    workflow_facts,
)
from temporal_threads.compat.self_check.fact import Fact

Instance = _workflow_instance._WorkflowInstanceImpl
FACT_MODULES = (workflow_facts, activity_facts, plugin_facts)
BREAKS = []


@pytest.fixture(autouse=True)
def checked_anew():
    check.broken_facts.cache_clear()
    yield
    check.broken_facts.cache_clear()


def breaks(*facts):
    """List a function that changes temporalio, with some words of each fact that it breaks."""

    def register(change):
        BREAKS.append(pytest.param(change, facts, id=change.__name__))
        return change

    return register


def around(patch, owner, name, wrapper):
    inner = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **options: wrapper(inner, *args, **options))


def rename(patch, owner, old):
    """Rename an attribute of ``owner``'s instances, for all code but the library's."""

    def read(self):
        if not sys._getframe(1).f_globals["__name__"].startswith("temporalio."):
            raise AttributeError(old)
        return vars(self)["renamed"]

    def write(self, value):
        vars(self)["renamed"] = value

    patch.setattr(owner, old, property(read, write), raising=False)


@breaks("cancels an async activity", "cancels an activity in a thread")
def no_running_activity(patch):
    rename(patch, _activity._ActivityInboundImpl, "_running_activity")


@breaks("cancels an async activity", "cancels an activity in a thread")
def a_cancel_only_sets_its_flag(patch):
    patch.setattr(
        _activity._RunningActivity, "cancel", lambda self, **_: self.cancelled_event.set()
    )


@breaks("cancels an activity in a thread")
def a_cancel_is_not_raised_in_threads(patch):
    patch.setattr(_activity._ThreadExceptionRaiser, "raise_in_thread", lambda *_: None)


@breaks("run_in_executor")
def sync_activities_go_straight_to_the_executor(patch):
    async def execute(inner, self, input):
        if input.executor:
            vars(asyncio.get_running_loop()).pop("run_in_executor", None)
        return await inner(self, input)

    around(patch, _activity._ActivityInboundImpl, "execute_activity", execute)


@breaks("_Context can be copied")
def activity_info_comes_from_another_variable(patch):
    first = ContextVar("first")
    around(patch, activity._Context, "set", lambda inner, it: (first.set(it), inner(it))[1])
    patch.setattr(activity, "info", lambda: first.get().info())


@breaks("asynchronous completion")
def another_error_asks_for_asynchronous_completion(patch):
    patch.setattr(activity, "raise_complete_async", sys.exit)


@breaks("unregistered activity")
def a_missing_activity_has_another_error(patch):
    async def execute(inner, self, start, *args):
        if start.activity_type not in self._activities:
            raise ApplicationError("no such activity", type="NotFoundError")
        return await inner(self, start, *args)

    around(patch, _activity._ActivityWorker, "_execute_activity", execute)


@breaks("a user's converter")
def every_converter_wraps_the_default(patch):
    class Wrapper:
        _inner_payload_converter = DefaultPayloadConverter()

    patch.setattr(activity, "payload_converter", Wrapper)


@breaks("the default converter's JSON")
def dataclasses_are_written_as_lists(patch):
    patch.setattr(AdvancedJSONEncoder, "default", lambda _, value: [str(value)])


@breaks("an activity's function")
def an_activity_loses_its_return_type(patch):
    patch.setattr(activity._Definition, "ret_type", property(lambda _: None, lambda *_: None))


@breaks("a workflow's class")
def a_workflow_keeps_its_failure_types_elsewhere(patch):
    definition = getattr(stand_ins.EmptyWorkflow, compat.WORKFLOW_MARK)
    patch.setitem(vars(definition), "failure_exception_types", [])


@breaks("is its event loop", "meets _inbound")
def interceptors_are_set_up_with_no_runtime(patch):
    def set_on_loop(inner, loop, runtime):
        inner(loop, runtime if loop is runtime else None)

    around(patch, workflow._Runtime, "set_on_loop", set_on_loop)


@breaks("eviction")
def eviction_is_not_a_replay(patch):
    around(patch, Instance, "workflow_is_replaying", lambda inner, run: inner(run) > run._deleting)


@breaks("eviction")
def eviction_refuses_nothing(patch):
    patch.setattr(Instance, "workflow_set_current_details", lambda *_: None)


@breaks("eviction")
def eviction_looks_like_a_query(patch):
    def refuse(inner, run, *args, **options):
        if run._deleting:
            raise workflow.ReadOnlyContextError("the run is being evicted")
        inner(run, *args, **options)

    around(patch, Instance, "workflow_set_current_details", refuse)


@breaks("a condition that raises")
def a_conditions_error_goes_to_its_waiter(patch):
    def check_condition(inner, run, condition, future):
        try:
            return inner(run, condition, future)
        except Exception:
            return future.cancel()

    around(patch, Instance, "_check_condition", check_condition)


@breaks("once the loop is idle", "a condition that raises")
def a_condition_is_checked_at_once(patch):
    async def wait(inner, run, condition, **options):
        try:
            if condition():
                return
        except RuntimeError:
            return
        await inner(run, condition, **options)

    around(patch, Instance, "workflow_wait_condition", wait)


@breaks("shows a reset", "shows a cancel")
def the_jobs_go_to_another_method(patch):
    real = Instance._run_once
    renamed = type(real)(real.__code__.replace(co_name="_run_loop"), real.__globals__)

    def activate(inner, run, activation):
        run._run_once = partial(renamed, run)
        return inner(run, activation)

    around(patch, Instance, "activate", activate)


@breaks("shows a reset")
def activate_does_not_look_run_once_up_on_the_run(patch):
    def activate(inner, run, activation):
        vars(run).pop("_run_once", None)
        return inner(run, activation)

    around(patch, Instance, "activate", activate)


@breaks("continue-as-new")
def continue_as_new_keeps_its_first_request(patch):
    error = _workflow_instance._ContinueAsNewError
    first = property(
        lambda it: vars(it)["first"], lambda it, new: vars(it).setdefault("first", new)
    )
    patch.setattr(error, "_input", first, raising=False)


@breaks("delivers a signal")
def signals_are_applied_by_another_method(patch):
    def apply(inner, run, job):
        return (
            real(run, job.signal_workflow) if job.HasField("signal_workflow") else inner(run, job)
        )

    real = Instance._apply_signal_workflow
    around(patch, Instance, "_apply", apply)
    patch.delattr(Instance, "_apply_signal_workflow")


@breaks("_updates has")
def update_handlers_are_kept_elsewhere(patch):
    patch.setattr(Instance, "workflow_set_update_handler", lambda *args: None)


@breaks("any arguments undecoded")
def a_handler_needs_its_number_of_arguments(patch):
    def convert(inner, run, payloads, types, *args):
        if types and len(types) != len(payloads):
            raise TypeError("the wrong number of arguments")
        return inner(run, payloads, types, *args)

    around(patch, Instance, "_convert_payloads", convert)


@breaks("create_task")
def create_task_cannot_be_replaced(patch):
    inner = Instance.create_task
    patch.setattr(Instance, "create_task", property(inner.__get__, lambda *_: None))


@breaks("_patches_memoized")
def only_taken_patches_are_remembered(patch):
    def patched(inner, run, id, **options):
        return inner(run, id, **options) or run._patches_memoized.pop(id)

    around(patch, Instance, "workflow_patch", patched)


@breaks("_timer_impl")
def timer_options_cannot_be_copied(patch):
    class Options:
        def __init__(self, user_metadata=None, event_group_markers=()):
            self.user_metadata, self.event_group_markers = user_metadata, event_group_markers

    patch.setattr(_workflow_instance, "_TimerOptions", Options)


@breaks("_timer_impl")
def timers_start_through_another_method(patch):
    patch.setattr(Instance, "_timer_impl", property(Instance._timer_impl.__get__, lambda *_: None))


@breaks("_apply_resolve_activity")
def activities_are_resolved_by_another_method(patch):
    inner = Instance._apply_resolve_activity
    patch.setattr(Instance, "_apply_resolve_activity", property(inner.__get__, lambda *_: None))


@breaks("meets _inbound")
def signals_take_another_way_to_the_interceptors(patch):
    def activate(inner, run, activation):
        vars(run._inbound).pop("handle_signal", None)
        return inner(run, activation)

    around(patch, Instance, "activate", activate)


@breaks("a client's _init_from_config")
def a_client_is_set_up_by_another_method(patch):
    inner = Client._init_from_config
    patch.setattr(Client, "_init_from_config", property(inner.__get__, lambda *_: None))


@breaks("a worker's _init_from_config")
def a_worker_is_set_up_before_its_last_plugin(patch):
    def __init__(self, client, *, plugins, **config):
        self._init_from_config(client, plugins[0].configure_worker(config))

    patch.setattr(Worker, "__init__", __init__)


@breaks("a replayer's _config")
def a_replayer_uses_a_copy_of_its_config(patch):
    patch.setattr(Replayer, "config", lambda self, **_: self._initial_config)


@breaks("Nexus operation")
def an_operation_has_no_task(patch):
    rename(patch, _workflow_instance._NexusOperationHandle, "_task")


@pytest.mark.parametrize(("change", "facts"), BREAKS)
def test_a_broken_fact_is_named_and_no_other(change, facts):
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        broken = check.broken_facts()
    assert [words for words in facts if not any(words in each for each in broken)] == []
    assert len(broken) == len(facts), broken


def test_every_fact_is_broken_by_some_test():
    words = [words for each in BREAKS for words in each.values[1]]
    facts = [fact.statement for module in FACT_MODULES for fact in module.FACTS]
    assert [fact for fact in facts if not any(each in fact for each in words)] == []


async def test_the_check_passes_in_silence_runs_once_and_leaves_the_caller_as_it_was(caplog):
    caplog.set_level(logging.DEBUG, "temporalio")
    before = asyncio.get_running_loop(), asyncio.current_task()
    compat.check_temporalio()
    compat.check_temporalio()
    assert check.broken_facts.cache_info().misses == 1
    assert caplog.records == []
    assert (asyncio.get_running_loop(), asyncio.current_task()) == before
    assert not workflow.in_workflow()
    assert not activity.in_activity()


def test_a_new_field_in_temporalio_is_no_reason_to_refuse(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Later(WorkflowInstanceDetails):
        something_new: int

    monkeypatch.setattr(stand_ins, "WorkflowInstanceDetails", Later)
    compat.check_temporalio()


def test_a_trial_that_never_ends_is_a_refusal(monkeypatch):
    may_end = threading.Event()
    for module in FACT_MODULES:
        monkeypatch.setattr(module, "FACTS", [Fact("it ends", may_end.wait)])
    monkeypatch.setattr(check, "_PATIENCE_SECONDS", 0)
    try:
        with pytest.raises(RuntimeError, match=r"it ends \(TimeoutError"):
            compat.check_temporalio()
    finally:
        may_end.set()


@activity.defn
async def anything() -> None: ...


async def test_a_worker_refuses_to_start_and_names_the_fact_and_the_versions(
    temporal_server, monkeypatch
):
    no_running_activity(monkeypatch)
    client = await Client.connect(temporal_server.address, plugins=[ThreadsPlugin()])
    for _ in range(2):
        with pytest.raises(RuntimeError) as refusal:
            async with Worker(client, task_queue="refused", activities=[anything]):
                pytest.fail("the worker started")
        assert "_running_activity cancels an async activity" in str(refusal.value)
        assert f"on temporalio {temporalio.__version__}." in str(refusal.value)
        assert f"tested with {check.NEWEST_WORKING}" in str(refusal.value)


async def test_a_script_that_would_host_its_lock_is_refused_too(temporal_server, monkeypatch):
    no_running_activity(monkeypatch)
    client = await Client.connect(temporal_server.address, plugins=[ThreadsPlugin()])
    with pytest.raises(RuntimeError, match="_running_activity"):
        async with Mutex("self-check", client=client).lock("r", 60):
            pytest.fail("the lock was granted")


def test_the_command_line_refuses_in_one_line(temporal_server):
    program = (
        "from temporalio.worker import _activity; del _activity._RunningActivity.cancel; "
        "from temporal_threads.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "worker", "--address", temporal_server.address]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=80)
    assert ended.returncode == 1
    [line] = ended.stderr.splitlines()
    assert line.startswith("error: temporal-threads cannot keep its promises")


def test_a_version_whose_core_loses_a_childs_cancel_is_refused(monkeypatch):
    monkeypatch.setattr(temporalio, "__version__", "1.37.0")
    with pytest.raises(compat.UnsupportedTemporalioError, match="has continued as new"):
        check.check_temporalio()
    for version in ("1.38.0", "1.100.0rc1"):
        monkeypatch.setattr(temporalio, "__version__", version)
        check.check_temporalio()


def test_the_oldest_working_version_is_the_one_declared():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"temporalio>={check.OLDEST_WORKING},<2" in project["dependencies"]
