"""Trying every fact once for each process, without disturbing that process."""

import logging
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import temporalio

from temporal_threads.compat.self_check.fact import Fact

OLDEST_WORKING = "1.38"
NEWEST_WORKING = "1.38"

# A trial takes about a millisecond. This only keeps one that never ends from hanging the worker.
_PATIENCE_SECONDS = 60.0
_LOGGERS = (
    "temporalio.activity",
    "temporalio.worker._activity",
    "temporalio.worker._workflow_instance",
)


class UnsupportedTemporalioError(RuntimeError):
    """The installed temporalio does not behave as the library needs it to."""


def check_temporalio() -> None:
    """Raise ``UnsupportedTemporalioError`` if any fact does not hold, or cannot be tried."""
    broken = list(broken_facts())
    if _release(temporalio.__version__) < _release(OLDEST_WORKING):
        # This fault is in the native core, which no trial reaches.
        broken.append("a cancel reaches a child workflow that has continued as new")
    if broken:
        raise UnsupportedTemporalioError(
            f"temporal-threads cannot keep its promises on temporalio {temporalio.__version__}. "
            f"It was tested with {NEWEST_WORKING}: run pip install "
            f"'temporalio=={NEWEST_WORKING}.*', or upgrade temporal-threads. "
            "It needs the following to be true:" + "".join(f"\n- {each}" for each in broken)
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


@cache
def broken_facts() -> Sequence[str]:
    """Give each fact that does not hold, with what its trial found."""
    # Only a process that makes a worker pays for these imports.
    from temporal_threads.compat.self_check import activity_facts, plugin_facts, workflow_facts

    facts = [*workflow_facts.FACTS, *activity_facts.FACTS, *plugin_facts.FACTS]
    errors: list[BaseException | None] = []
    # The trials run event loops of their own, and the caller's thread usually has one running.
    thread = threading.Thread(
        target=_try_all, args=(facts, errors), name="temporal-threads-self-check", daemon=True
    )
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    outcomes = [*errors, TimeoutError("its trial did not end")]
    return [
        f"{fact.statement} ({type(error).__name__}: {error})"
        for fact, error in zip(facts, outcomes, strict=False)
        if error is not None
    ]


def _try_all(facts: Sequence[Fact], errors: list[BaseException | None]) -> None:
    with _unlogged():
        for fact in facts:
            try:
                fact.trial()
            except BaseException as error:
                errors.append(error)
            else:
                errors.append(None)


@contextmanager
def _unlogged() -> Iterator[None]:
    """Drop what temporalio logs on this thread, as some trials fail a task on purpose."""
    ours = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        return threading.get_ident() != ours

    loggers = [logging.getLogger(name) for name in _LOGGERS]
    for logger in loggers:
        # This goes first, so that a filter which listens for failed tasks does not hear these.
        logger.filters = [keep, *logger.filters]
    try:
        yield
    finally:
        for logger in loggers:
            logger.filters = [each for each in logger.filters if each is not keep]
