"""The reports on one holder's ticket, which say that work under its lease still runs.

A *timed* report lapses unless it is renewed, so a reporter that dies frees the lock. A *standing*
report has no time. It lasts until the holder releases or its run closes.
"""

from __future__ import annotations

from collections.abc import Callable

from temporal_threads.proto.locks_pb2 import Report, RunningWork, Ticket

_MAX_NAMED_REPORTS = 16
_MAX_DESCRIPTION_LENGTH = 200


def is_standing(work: RunningWork) -> bool:
    return not work.until_ms


def has_standing(holder: Ticket) -> bool:
    return any(map(is_standing, holder.running))


def descriptions(holder: Ticket, now: int) -> list[str]:
    """Describe the work whose reports have not lapsed, for people to read."""
    current = (work for work in holder.running if is_standing(work) or work.until_ms > now)
    return [work.what or "other work" for work in current]


def note(holder: Ticket, report: Report, now: int) -> None:
    """Add, renew or withdraw the entry of the report's sender."""
    _drop(holder, lambda work: work.reporter == report.reporter or 0 < work.until_ms <= now)
    if report.stopped or holder.forced or (holder.released and not report.lasts_ms):
        return
    work = holder.running.add(
        reporter=report.reporter,
        what=report.what[:_MAX_DESCRIPTION_LENGTH],
        lasts_ms=report.lasts_ms,
        until_ms=now + report.lasts_ms if report.lasts_ms else 0,
    )
    if sum(bool(each.reporter) for each in holder.running) > _MAX_NAMED_REPORTS:
        work.reporter = work.what = ""
        _merge_nameless(holder)


def end_standing(holder: Ticket, until_ms: int) -> None:
    """Have the standing reports lapse at ``until_ms``, because nobody will withdraw them now."""
    for work in filter(is_standing, holder.running):
        work.until_ms = until_ms


def allow_for_silence(holder: Ticket, now: int) -> None:
    """Give each timed report one more term, after a time in which renewals could not arrive.

    This works once for each renewal, so a lock that is always late still moves on.
    """
    for work in holder.running:
        if work.lasts_ms:
            work.until_ms = max(work.until_ms, now + work.lasts_ms)
            work.lasts_ms = 0


def forget_names(holder: Ticket) -> None:
    """Shrink the reports to two small entries at most, which keep the lock for just as long."""
    for work in holder.running:
        work.reporter = work.what = ""
        work.lasts_ms = 0
    _merge_nameless(holder)


def _merge_nameless(holder: Ticket) -> None:
    """Merge the entries without a name into one that stands and one that is timed."""
    nameless = [work for work in holder.running if not work.reporter]
    merged = [RunningWork()] if any(map(is_standing, nameless)) else []
    if until_ms := max((work.until_ms for work in nameless), default=0):
        lasts_ms = max(work.lasts_ms for work in nameless)
        merged.append(RunningWork(until_ms=until_ms, lasts_ms=lasts_ms))
    _drop(holder, lambda work: not work.reporter)
    holder.running.extend(merged)


def _drop(holder: Ticket, unwanted: Callable[[RunningWork], bool]) -> None:
    for index in reversed(range(len(holder.running))):
        if unwanted(holder.running[index]):
            del holder.running[index]
