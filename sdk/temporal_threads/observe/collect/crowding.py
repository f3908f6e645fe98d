"""Keeping a crowded timeline quick to draw, by making one bar of short ones that are close."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence

from temporal_threads.observe.lanes import Bar, Timeline

_MAX_BARS = 12_000
_FINEST_SHARE = 1 / 4_000


def merge_crowded_bars(timeline: Timeline) -> None:
    """Merge no more bars than it takes to get within the limit. A failure keeps its own bar."""
    lanes = [lane for section in timeline.sections for lane in section.lanes.values()]
    if sum(len(lane.bars) for lane in lanes) <= _MAX_BARS:
        return
    rows = [rows_of(lane.bars, timeline.now) for lane in lanes]
    length = timeline.now - timeline.since
    span = length * _FINEST_SHARE
    while True:
        runs = [[run for row in each for run in _runs(row, span)] for each in rows]
        if sum(map(len, runs)) <= _MAX_BARS or span >= length:
            break
        span *= 1.3
    for lane, each in zip(lanes, runs, strict=True):
        lane.bars = list(map(_merged, each))
    timeline.notes.append(
        "Short bars that are close together are drawn as one, which is fainter if it has gaps. "
        "A shorter window shows each of them."
    )


def rows_of(bars: Sequence[Bar], now: float) -> list[list[Bar]]:
    """Put each bar in the first row that has room for it, as the page will."""
    rows: list[list[Bar]] = []
    free: list[int] = []
    taken: list[tuple[float, int]] = []
    for bar in sorted(bars, key=lambda bar: bar.began):
        while taken and taken[0][0] <= bar.began:
            heapq.heappush(free, heapq.heappop(taken)[1])
        if not free:
            free.append(len(rows))
            rows.append([])
        number = heapq.heappop(free)
        rows[number].append(bar)
        heapq.heappush(taken, (bar.ended or now, number))
    return rows


def _runs(row: Sequence[Bar], span: float) -> Iterator[list[Bar]]:
    """Split a row into runs of one kind, each no longer than ``span`` unless it is one bar."""
    run = [row[0]]
    for bar in row[1:]:
        first = run[0]
        is_alike = bar.kind == first.kind and not (bar.failure or first.failure)
        if is_alike and 0 < bar.ended <= first.began + span:
            run.append(bar)
        else:
            yield run
            run = [bar]
    yield run


def _merged(run: Sequence[Bar]) -> Bar:
    if len(run) == 1:
        return run[0]
    began, ended = run[0].began, run[-1].ended
    filled = sum(bar.ended - bar.began for bar in run) / (ended - began) if ended > began else 1
    longest = max(run, key=lambda bar: bar.ended - bar.began)
    details = [f"They fill {filled:.0%} of this bar", f"The longest: {longest.label}"]
    return Bar(run[0].kind, f"{len(run):,} in a row", began, ended, details=details, filled=filled)
