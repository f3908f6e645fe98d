"""``@thread`` and ``ChildWorkflow``: what lets a function run as a child workflow."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, TypeVar, cast, get_type_hints, overload

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import (
    Priority,
    RawValue,
    RetryPolicy,
    TypedSearchAttributes,
    VersioningBehavior,
    WorkflowIDReusePolicy,
)

from temporal_threads import compat
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.durations import Duration, seconds
from temporal_threads.runtime.run import Run, current_run
from temporal_threads.threads.child.sharing import shared_type
from temporal_threads.threads.tree import LocalTree

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_CLASS_PREFIX = "_ThreadWorkflow_"
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True, kw_only=True)
class ChildWorkflow:
    """The placement that runs a thread as a child workflow, with a history of its own.

    Pass it as ``placement=`` with a ``@thread`` function. The options are those of temporalio's
    ``start_child_workflow``, and each timeout is a ``timedelta`` or a number of seconds. If the
    parent workflow is terminated, so is the child.

    Arguments, results and errors are copied through the payload converter, so the ``details`` of
    the child's error are decoded without type hints.
    """

    id: str | None = None
    """The workflow ID, of at most 990 bytes.

    By default, a unique one is made from the parent's ID and the thread's name. ``spawn_each`` and
    ``run_sharded`` add ``-1``, ``-2`` and so on to an ID that you give. A fan-out reads it as a
    template, such as ``"doc-{item}"``, ``"doc-{item.key}"`` or ``"row-{index}"``.
    """
    task_queue: str | None = None
    """The task queue of the workers that serve the function. The default is the parent's."""
    execution_timeout: Duration | None = None
    """The longest that the child may take, with all its retries and continue-as-new runs."""
    run_timeout: Duration | None = None
    """The longest that one run of the child may take."""
    task_timeout: Duration | None = None
    """The longest that one workflow task of the child may take."""
    id_reuse_policy: WorkflowIDReusePolicy = WorkflowIDReusePolicy.ALLOW_DUPLICATE
    """Whether the child may use the ID of a workflow that has closed."""
    retry_policy: RetryPolicy | None = None
    """How the server retries the whole child if it fails. By default it is not retried."""
    memo: Mapping[str, Any] | None = None
    """The child's memo."""
    search_attributes: TypedSearchAttributes | None = None
    """The search attributes that the child starts with."""
    static_summary: str | None = None
    """A one-line summary of the child for Temporal's Web UI."""
    static_details: str | None = None
    """A longer description of the child for Temporal's Web UI."""
    priority: Priority = Priority.default
    """The priority of the child's tasks on their task queue."""

    def __post_init__(self) -> None:
        for name in ("execution_timeout", "run_timeout", "task_timeout"):
            if getattr(self, name) is not None:
                seconds(getattr(self, name), name, positive=True)
        if callable(self.id):
            raise TypeError(
                "a child workflow's id must be a string. In a fan-out it is a template that can "
                'name the item, as in id="doc-{item}" or id="doc-{item.key}"'
            )
        if self.id is not None and not 0 < len(self.id.encode()) <= 990:
            raise ValueError("a child workflow's id must have 1 to 990 bytes")


class ThreadFunction(Protocol[P, T_co]):
    """An async function marked with ``@thread``."""

    __name__: str
    workflow: type
    """The workflow class to register on workers and replayers."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T_co]: ...


@dataclass(frozen=True)
class ThreadDefinition:
    """What a parent needs to know to call a ``@thread`` function as a child workflow."""

    name: str
    workflow_type: str
    signature: inspect.Signature
    hints: Mapping[str, Any]
    drops_result_over: int = 0
    """If set, the parent has no use for the result, and no room for one of more bytes."""

    def bind(self, args: Sequence[Any]) -> dict[str, Any]:
        """Give every argument by name, with defaults filled in.

        temporalio drops all the type hints of a call that leaves out a defaulted argument.
        """
        try:
            bound = self.signature.bind(*args)
        except TypeError as error:
            raise TypeError(f"{self.name}() {error}") from None
        bound.apply_defaults()
        return bound.arguments

    def check_untyped(self, parameter: str, value: object, sent: Payload) -> None:
        """Refuse a value that would arrive as something else for want of an annotation."""
        if parameter not in self.hints and workflow.payload_converter().from_payload(sent) != value:
            what = "its return type" if parameter == "return" else f"its parameter {parameter!r}"
            raise TypeError(
                f"{self.name}() runs as a child workflow, where a {type(value).__name__} would "
                f"lose its type: annotate {what}"
            )

    def check_served(self, run: Run, task_queue: str | None) -> None:
        """Fail the workflow task if this worker is to run the function, and does not serve it."""
        known = run.settings.workflow_types
        if (
            known is not None
            and self.workflow_type not in known
            and task_queue in (None, run.info.task_queue)
            and not workflow.unsafe.is_replaying()
        ):
            # This is not raised, as code that caught it would depend on which worker runs it.
            compat.fail_workflow_task(
                ValueError(
                    f"{self.name}() is to run as a child workflow, but this worker does not serve "
                    f"it: add {self.name}.workflow to the worker's workflows"
                )
            )


def definition_of(fn: Callable[..., Any]) -> ThreadDefinition:
    definition: ThreadDefinition | None = getattr(fn, "__thread_definition__", None)
    if definition is None:
        raise TypeError(
            f"{fn!r} cannot run as a child workflow: mark a module-level async function with "
            "@thread, and pass its arguments to spawn()"
        )
    return definition


def innermost_thread_function() -> object | None:
    """Give the ``@thread`` function that the caller is running in, if there is one."""
    frame = inspect.currentframe()
    while frame is not None:
        if cls := frame.f_globals.get(_CLASS_PREFIX + frame.f_code.co_qualname):
            return cast(object, cls.__thread_function__)
        frame = frame.f_back
    return None


@overload
def thread(fn: Callable[P, Awaitable[T]], /) -> ThreadFunction[P, T]: ...


@overload
def thread(
    *, name: str | None = None, versioning_behavior: VersioningBehavior = ...
) -> Callable[[Callable[P, Awaitable[T]]], ThreadFunction[P, T]]: ...


def thread(
    fn: Callable[..., Awaitable[Any]] | None = None,
    /,
    *,
    name: str | None = None,
    versioning_behavior: VersioningBehavior = VersioningBehavior.UNSPECIFIED,
) -> Any:
    """Mark a module-level async function, so that it can run as a child workflow.

    Write ``@thread`` or ``@thread(name=...)``. The function stays an ordinary one, which you can
    call, or spawn in either placement. Once spawned, it may also continue as new.

    The function gains the attribute ``workflow``, a workflow class to register on workers and
    replayers. Annotate the parameters and the result, so that their values keep their types when
    they are copied.

    Args:
        fn: The function. A child workflow gets only positional arguments, so ``*args``,
            ``**kwargs`` and keyword-only parameters without defaults are refused.
        name: The workflow type. The default is the function's name.
        versioning_behavior: As for ``workflow.defn``.

    Raises:
        TypeError: The function is not async, is not at module level, or has a refused parameter.
    """

    def mark(fn: Any) -> Any:
        if not inspect.iscoroutinefunction(fn) or fn.__qualname__ != fn.__name__:
            raise TypeError(f"@thread needs an async function at module level, not {fn!r}")
        return _give_workflow(fn, name or fn.__name__, versioning_behavior)

    return mark if fn is None else mark(fn)


class _RunOnly(type):
    """The metaclass of a thread's workflow class, which lists only its run method.

    The sandbox defines each class anew for every run. Nearly all the cost of that is
    ``workflow.defn`` searching the inherited members for handlers, which this spares it.
    """

    def __dir__(cls) -> list[str]:
        return ["run"]


def _give_workflow(fn: Any, workflow_type: str, versioning: VersioningBehavior) -> Any:
    """Define the workflow class that runs ``fn``, and set it as ``fn.workflow``."""
    parameters = []
    for parameter in inspect.signature(fn).parameters.values():
        if parameter.kind in _POSITIONAL:
            parameters.append(parameter)
        elif parameter.default is parameter.empty:
            raise TypeError(
                f"@thread {fn.__name__}() cannot take {parameter}: a child workflow gets a fixed "
                "list of positional arguments"
            )
    definition = ThreadDefinition(
        fn.__name__, workflow_type, inspect.Signature(parameters), get_type_hints(fn)
    )

    async def run(self: object, *args: Any) -> Any:
        budget, start = current_run().part(Budget), current_run().part(LocalTree).start
        result = await fn(*args)
        sent = workflow.payload_converter().to_payload(result)
        if start and 0 < start.drops_result_over < sent.ByteSize():
            return None
        definition.check_untyped("return", result, sent)
        budget.check_payload(sent.ByteSize(), f"the result of {fn.__name__}()")
        return result

    # The sandbox imports a workflow class by name from its module, so the class goes in the
    # function's own: each run then gets its own copy of that module, function included.
    class_name = _CLASS_PREFIX + fn.__name__
    run.__module__ = fn.__module__
    run.__qualname__ = f"{class_name}.run"
    # A shared argument comes as a reference, which the workflow interceptor replaces.
    run.__annotations__ = {
        name: hint if name == "return" or shared_type(hint) is None else RawValue
        for name, hint in definition.hints.items()
    }
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    cast(Any, run).__signature__ = inspect.Signature([this, *parameters])
    cls: type = _RunOnly(
        class_name,
        (),
        {
            "__module__": fn.__module__,
            "__doc__": fn.__doc__,
            "__thread_function__": staticmethod(fn),
            "run": workflow.run(run),
        },
    )
    fn.workflow = workflow.defn(name=workflow_type, versioning_behavior=versioning)(cls)
    fn.__thread_definition__ = definition
    inspect.unwrap(fn).__globals__[class_name] = cls
    return fn
