"""Recognising what ``@workflow.defn`` and ``@activity.defn`` have decorated.

These functions are given every global of a user's module, which may include lazy proxies that act
on any attribute access. They therefore never call ``getattr`` or ``isinstance`` on an unknown
value. tests/cli/test_definitions.py pins them.
"""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import TypeGuard, cast

from temporal_threads.compat.definitions import ACTIVITY_MARK, WORKFLOW_MARK


def is_workflow_class(value: object) -> TypeGuard[type]:
    """Return whether ``value`` is a class with its own ``@workflow.defn``, not an inherited one."""
    return issubclass(type(value), type) and WORKFLOW_MARK in vars(value)


def is_activity(value: object) -> TypeGuard[Callable[..., object]]:
    """Return whether a worker can register ``value`` as an activity. A class needs an instance."""
    if issubclass(type(value), type):
        return False
    function = cast(MethodType, value).__func__ if issubclass(type(value), MethodType) else value
    return inspect.getattr_static(function, ACTIVITY_MARK, None) is not None


def run_method(workflow_class: type) -> Callable[..., object]:
    """Return the unbound ``@workflow.run`` method of a workflow class."""
    method: Callable[..., object] = getattr(workflow_class, WORKFLOW_MARK).run_fn
    return method
