"""The arguments and options that the ``lock`` and ``pool`` commands share, and their parsers."""

import re
from typing import Annotated

from typer import Argument, Option

from temporal_threads.cli.errors import UsageError
from temporal_threads.runtime.durations import seconds

LockNamespace = Annotated[
    str, Argument(metavar="NAMESPACE", help="The lock namespace, as in Mutex(NAMESPACE).")
]
Resource = Annotated[
    str, Argument(metavar="RESOURCE", help="The resource, or the name of a semaphore or pool.")
]
PoolName = Annotated[str, Argument(metavar="POOL", help="The pool's name.")]
IsPool = Annotated[bool, Option("--pool", help="RESOURCE names a pool.")]
IsSemaphore = Annotated[bool, Option("--semaphore", help="RESOURCE names a semaphore.")]
Watch = Annotated[bool, Option("--watch", help="Go on showing changes, until Ctrl-C.")]

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_NUMBER = r"[0-9]+\.?[0-9]*|\.[0-9]+"
_PART = re.compile(rf"({_NUMBER})(ms|[dhms])")


def parse_duration(text: str, option: str, *, positive: bool = False) -> float:
    """Parse a number of seconds, or a duration such as 1h30m as Temporal's own CLI takes it."""
    spelled = f"{text}s" if re.fullmatch(_NUMBER, text) else text
    if not spelled or _PART.sub("", spelled):
        raise UsageError(f"{option} takes seconds, or a duration such as 1h30m, not {text!r}")
    total = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(spelled))
    try:
        return seconds(total, option, positive=positive)
    except ValueError as error:
        raise UsageError(str(error)) from None


def parse_labels(texts: list[str] | None, option: str = "--label") -> dict[str, str]:
    """Parse labels, each of which is NAME=VALUE."""
    labels: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise UsageError(f"{option} takes NAME=VALUE, not {text!r}")
        if labels.setdefault(name, value) != value:
            raise UsageError(f"{option} gives {name!r} two values, and a member has only one")
    return labels
