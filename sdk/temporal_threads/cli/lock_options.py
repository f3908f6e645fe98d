"""The arguments and options that the ``lock`` and ``pool`` commands share, and their parsers."""

import re
import time
from datetime import datetime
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
IsRate = Annotated[bool, Option("--rate", help="RESOURCE names a rate limit.")]
Watch = Annotated[
    bool, Option("--watch", help="Keep showing changes until Ctrl-C, and then exit with 0.")
]
Since = Annotated[
    str | None,
    Option(
        metavar="TIME",
        help="The start of the period: a duration ago, such as 90m or 7d, or an ISO 8601 "
        "time, which is local if it has no zone. Default: 24h.",
    ),
]
Until = Annotated[
    str | None,
    Option(
        metavar="TIME", help="The end of the period, in the same forms as --since. Default: now."
    ),
]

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


def parse_window(since: str | None, until: str | None) -> tuple[int, int]:
    """Parse ``--since`` and ``--until`` into milliseconds since 1970."""
    now = time.time()
    began = _parse_moment("24h" if since is None else since, "--since", now)
    ended = now if until is None else min(_parse_moment(until, "--until", now), now)
    since_ms, until_ms = max(round(began * 1000), 1), round(ended * 1000)
    if since_ms >= until_ms:
        raise UsageError("--since must be in the past, and earlier than --until")
    return since_ms, until_ms


def _parse_moment(text: str, option: str, now: float) -> float:
    if "-" not in text:
        return now - parse_duration(text, option)
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise UsageError(
            f"{option} takes a duration such as 24h, or a time such as 2027-01-31T09:00Z, "
            f"not {text!r}"
        ) from None


def parse_rate(text: str) -> tuple[float, float]:
    """Parse N, or N/TIME, into a number of tokens and the seconds in which they are gained."""
    number, slash, per = text.partition("/")
    if not re.fullmatch(_NUMBER, number):
        raise UsageError(f"--rate takes N for each second, or N/TIME such as 50/1m, not {text!r}")
    per = f"1{per}" if per in _UNITS else per
    return float(number), parse_duration(per, "--rate", positive=True) if slash else 1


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
