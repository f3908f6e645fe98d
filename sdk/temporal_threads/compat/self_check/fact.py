"""What a fact is, and how its trial says that it does not hold."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Fact:
    """A statement about temporalio, and a trial that raises unless the statement is true."""

    statement: str
    trial: Callable[[], None]


def expect(found: object, wanted: object) -> None:
    """Raise unless the two are equal. Unlike ``assert``, this survives ``python -O``."""
    if found != wanted:
        raise AssertionError(f"expected {wanted!r}, found {found!r}")
