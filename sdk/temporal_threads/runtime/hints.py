"""What the library needs to know about users' type hints."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin


def admits_none(hint: object) -> bool:
    """Whether None is of type ``hint``. A converter does not check: it lets None through."""
    if get_origin(hint) in (Union, UnionType, Annotated, Literal):
        return any(map(admits_none, get_args(hint)))
    return hint in (None, NoneType, Any, object)
