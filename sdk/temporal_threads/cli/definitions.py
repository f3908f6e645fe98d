"""Find the workflows and activities in a module."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import MethodType, ModuleType
from typing import Any

from temporal_threads.cli.errors import UsageError
from temporal_threads.compat import ACTIVITY_MARK, WORKFLOW_MARK


@dataclass(frozen=True)
class Definitions:
    """What a worker registers, each once, in the order found."""

    workflows: list[type]
    activities: list[Callable[..., Any]]


def find_definitions(modules: Iterable[ModuleType]) -> Definitions:
    """Collect what the modules' globals define or import."""
    values: list[Any] = [
        part for module in modules for value in vars(module).values() for part in _parts(value)
    ]
    return Definitions(
        workflows=_unique(filter(_is_workflow, values)),
        activities=_unique(filter(_is_activity, values)),
    )


def workflow_name(workflow: type) -> str | None:
    """The workflow type, or None for a dynamic workflow."""
    name: str | None = getattr(workflow, WORKFLOW_MARK).name
    return name


def run_signature(workflow: type) -> inspect.Signature:
    """The signature of the workflow's run method, without ``self``."""
    signature = inspect.signature(getattr(workflow, WORKFLOW_MARK).run_fn)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def choose_workflow(module: ModuleType, name: str | None) -> type:
    """The workflow with this class name or type. With no name, the module's only one."""
    workflows = [
        each
        for each in find_definitions([module]).workflows
        if workflow_name(each) and not hasattr(each, "__thread_function__")
    ]
    if not workflows:
        raise UsageError(f"{module.__name__} has no @workflow.defn class to run")
    if name is None:
        matches = [each for each in workflows if each.__module__ == module.__name__] or workflows
        problem = "has several workflows"
    else:
        matches = [each for each in workflows if name in (each.__name__, workflow_name(each))]
        problem = f"has {'several workflows' if matches else 'no workflow'} named {name}"
    if len(matches) != 1:
        choices = ", ".join(f":{each.__name__}" for each in matches or workflows)
        raise UsageError(f"{module.__name__} {problem}: end the target with one of {choices}")
    return matches[0]


def _unique(values: Iterable[Any]) -> list[Any]:
    # By equality: each access makes a new bound method, and a callable object may have no hash.
    found: list[Any] = []
    for value in values:
        if value not in found:
            found.append(value)
    return found


def _parts(value: object) -> Iterator[object]:
    yield value
    if issubclass(type(value), type | ModuleType):
        return
    # What @thread and @per_item attach to a function.
    for name in ("workflow", "activity"):
        if callable(value) and _has(value, name):
            yield getattr(value, name)
    for name in dir(type(value)):
        member = inspect.getattr_static(type(value), name, None)
        if inspect.isfunction(member) and _is_activity(member):
            yield getattr(value, name)


def _is_workflow(value: Any) -> bool:
    return issubclass(type(value), type) and WORKFLOW_MARK in vars(value)


def _is_activity(value: Any) -> bool:
    function = value.__func__ if issubclass(type(value), MethodType) else value
    return not issubclass(type(value), type) and _has(function, ACTIVITY_MARK)


def _has(value: object, name: str) -> bool:
    # Statically, as a module's globals may hold lazy proxies that act on any attribute access.
    return inspect.getattr_static(value, name, None) is not None
