"""From pairs to a verdict."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .model import Bisection, Pair
from .search import Search, Step, Verdict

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


@dataclass(frozen=True)
class Finding:
    """The end of a bisection. A step names its builds by their indexes."""

    job: str
    verdict: Verdict
    culprit: str | None
    explanation: str
    steps: Sequence[Step]


def conclude(job: Bisection, search: Search) -> Finding:
    assert search.verdict is not None
    step = search.steps[-1]
    a, b = job.builds[step.a], job.builds[step.b]
    measured = (
        f"from build {a} to build {b}, the time changes by {step.slowdown:+.0%} on {step.bot}"
    )
    explanation = {
        "regression": f"build {b} is the culprit: {measured}",
        "no regression": f"no regression of {job.min_slowdown:.0%} or more: {measured}",
        "inconclusive": (
            f"inconclusive: no one build is clearly {job.min_slowdown:.0%} slower than the one "
            "before. The slowdown is gradual, or the noise needs a higher max_pairs"
        ),
    }[search.verdict]
    culprit = b if search.verdict == "regression" else None
    return Finding(job.name, search.verdict, culprit, explanation, search.steps)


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
