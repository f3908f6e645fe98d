"""From pairs to a verdict."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .model import Pair

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Summary:
    """Times are in seconds. A difference is B less A, within one pair."""

    job: str
    median_a: float
    median_b: float
    median_difference: float
    interval: tuple[float, float]
    confidence: float
    verdict: Literal["B is faster", "B is slower", "no clear difference"]
    pairs: Sequence[Pair]


def summarize(job: str, pairs: Sequence[Pair]) -> Summary:
    differences = [pair.b.seconds - pair.a.seconds for pair in pairs]
    low, high, confidence = median_interval(differences)
    return Summary(
        job,
        statistics.median(pair.a.seconds for pair in pairs),
        statistics.median(pair.b.seconds for pair in pairs),
        statistics.median(differences),
        (low, high),
        confidence,
        "B is slower" if low > 0 else "B is faster" if high < 0 else "no clear difference",
        pairs,
    )


def median_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The sign test's interval for the median, and its exact confidence.

    It assumes no distribution, which suits timings with their long tails. Each value falls below
    the true median as a fair coin falls, so the binomial says how many to trim from each end.
    """
    ordered, count = sorted(values), len(values)

    def confidence(trimmed: int) -> float:
        return 1 - 2 * sum(math.comb(count, below) for below in range(trimmed + 1)) / (1 << count)

    trimmed = 0
    while confidence(trimmed + 1) >= CONFIDENCE:
        trimmed += 1
    return ordered[trimmed], ordered[-1 - trimmed], confidence(trimmed)


def table(summaries: Sequence[Summary]) -> str:
    rows = [["job", "pairs", "A ms", "B ms", "B-A ms", f"{CONFIDENCE:.0%} interval", "verdict"]]
    rows += [
        [
            summary.job,
            str(len(summary.pairs)),
            f"{summary.median_a * 1000:.1f}",
            f"{summary.median_b * 1000:.1f}",
            f"{summary.median_difference * 1000:+.1f}",
            " to ".join(f"{end * 1000:+.1f}" for end in summary.interval),
            summary.verdict,
        ]
        for summary in summaries
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = [zip(row, "<>>>>><", widths, strict=True) for row in rows]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in row).rstrip() for row in aligned
    )
