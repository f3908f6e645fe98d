"""What ``@per_item`` and ``@per_batch`` record about a function."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints


@dataclass
class WorkDefinition:
    """A ``@per_item`` or ``@per_batch`` function and its activity type.

    The type hints are resolved on first use, as they may name classes that are defined after the
    function.
    """

    name: str
    fn: Callable[..., Any]
    per_batch: bool = False
    combine: Callable[[Any, Any], Any] | None = None

    @property
    def decorator(self) -> str:
        return "@per_batch" if self.per_batch else "@per_item"

    @cached_property
    def hints(self) -> dict[str, type]:
        return get_type_hints(self.fn)

    @cached_property
    def item_type(self) -> type | None:
        """The type of one item, if the hints give it."""
        hint = self._parameter_types[0]
        return element_type(hint) if self.per_batch else hint

    @property
    def argument_types(self) -> list[type | None]:
        """The types of the parameters that follow the item or the batch."""
        return self._parameter_types[1:]

    @cached_property
    def result_type(self) -> type | None:
        """The type of one item's result, if the hints give it."""
        hint = self.hints.get("return")
        if not self.per_batch or hint in (None, NoneType):
            return hint
        # A function that returns None gives None for each of its rows.
        elements = [each if each is NoneType else element_type(each) for each in _members(hint)]
        if None in elements:
            return None
        results = [each for element in elements for each in _members(element) if not _fails(each)]
        return reduce(operator.or_, results) if results else None

    @cached_property
    def may_return_none(self) -> bool:
        """Whether the return hint, if there is one, allows None."""
        hint: object = self.hints.get("return", Any)
        return any(each in (Any, object, NoneType) for each in _members(hint))

    @cached_property
    def _parameter_types(self) -> list[type | None]:
        return [self.hints.get(name) for name in inspect.signature(self.fn).parameters]


def element_type(hint: object) -> Any:
    """Give ``T`` for ``list[T]``, ``tuple[T, ...]`` and the like, or None for any other hint."""
    origin, arguments = get_origin(hint), get_args(hint)
    holds_list = isinstance(origin, type) and issubclass(list, origin)
    is_uniform_tuple = origin is tuple and arguments[1:] == (...,)
    return arguments[0] if (holds_list or is_uniform_tuple) and arguments else None


def _members(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _fails(hint: Any) -> bool:
    """Whether a value of this type stands for the failure of a row."""
    kind = get_origin(hint) or hint
    return isinstance(kind, type) and issubclass(kind, BaseException)
