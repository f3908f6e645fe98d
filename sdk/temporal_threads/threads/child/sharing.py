"""Arguments that a child workflow shares with its parent, instead of getting a copy."""

from __future__ import annotations

from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin

from temporalio.api.common.v1 import Payload


class Shareable:
    """The base of what may be shared. A feature's service then answers the child's requests."""

    def __child_argument__(self, number: int, hint: Any) -> Payload:
        """Make what the child gets in its place. ``number`` tells it from the child's others.

        Raises ``TypeError`` if the child expects values of another type than this has.
        """
        raise NotImplementedError


class SharedArgument(NamedTuple):
    """What a parent has shared, and the ``T`` of the child's annotation, as in ``Channel[T]``."""

    value: Shareable
    hint: Any


def shared_type(annotation: Any) -> Any | None:
    """Give the ``T`` of an annotation such as ``Channel[T] | None``, or None for any other kind."""
    if get_origin(annotation) in (Union, UnionType):
        others = [each for each in get_args(annotation) if each is not NoneType]
        return shared_type(others[0]) if len(others) == 1 else None
    origin = get_origin(annotation) or annotation
    if isinstance(origin, type) and issubclass(origin, Shareable):
        return next(iter(get_args(annotation)), Any)
    return None
