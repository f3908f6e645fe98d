"""Finding the workflows and activities in a user's modules."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import TypeVar

from temporal_threads.cli.errors import UsageError
from temporal_threads.compat import decorators, workflow_type

T = TypeVar("T")


@dataclass(frozen=True)
class Definitions:
    """The workflows and activities for a worker to register, each once, in the order found."""

    workflows: list[type]
    activities: list[Callable[..., object]]


def find_definitions(modules: Iterable[ModuleType]) -> Definitions:
    """Collect the workflows and activities that the modules define or import as globals."""
    values = [
        candidate
        for module in modules
        for value in vars(module).values()
        for candidate in _candidates(value)
    ]
    return Definitions(
        workflows=_unique(filter(decorators.is_workflow_class, values)),
        activities=_unique(filter(decorators.is_activity, values)),
    )


def run_signature(workflow: type) -> inspect.Signature:
    """Return the signature of the workflow's run method, without ``self``."""
    signature = inspect.signature(decorators.run_method(workflow))
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def choose_workflow(module: ModuleType, name: str | None) -> type:
    """Return the workflow that has this class name or workflow type.

    Without a name, return the only workflow that the module defines, or else the only one that it
    imports. Dynamic workflows and those of ``@thread`` functions are never chosen.
    """
    workflows = [
        each
        for each in find_definitions([module]).workflows
        if workflow_type(each) and not hasattr(each, "__thread_function__")
    ]
    if not workflows:
        raise UsageError(f"{module.__name__} has no @workflow.defn class to run")
    if name is None:
        matches = [each for each in workflows if each.__module__ == module.__name__] or workflows
        problem = "has several workflows"
    else:
        matches = [each for each in workflows if name in (each.__name__, workflow_type(each))]
        problem = f"has {'several workflows' if matches else 'no workflow'} named {name}"
    if len(matches) != 1:
        choices = ", ".join(f":{each.__name__}" for each in matches or workflows)
        raise UsageError(f"{module.__name__} {problem}: end the target with one of {choices}")
    return matches[0]


def _unique(values: Iterable[T]) -> list[T]:
    # A set would not do, because a callable object may have no hash. Identity would not either,
    # because each access to a method makes a new bound method.
    found: list[T] = []
    for value in values:
        if value not in found:
            found.append(value)
    return found


def _candidates(value: object) -> Iterator[object]:
    """Yield a global, and whatever it carries that may be a workflow or an activity.

    Attributes are looked up statically first, because a global may be a lazy proxy that acts on
    any attribute access.
    """
    yield value
    if issubclass(type(value), type | ModuleType):
        return
    # @thread and @per_item attach these attributes to a function.
    for name in ("workflow", "activity"):
        if callable(value) and inspect.getattr_static(value, name, None) is not None:
            yield getattr(value, name)
    for name in dir(type(value)):
        member = inspect.getattr_static(type(value), name, None)
        if inspect.isfunction(member) and decorators.is_activity(member):
            yield getattr(value, name)
