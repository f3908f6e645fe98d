"""The search for the build that made a command slower. It decides, and measures nothing itself.

Timings on a busy machine have long tails, and one wrong step sends a binary search into the wrong
half for good. So each step times pairs until their votes are clear, the culprit is confirmed
against the build before it, and a search whose culprit is not confirmed starts again.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .model import VERDICT_LEAD, Pair

# If each pair is wrong one time in five, a wrong answer gets this far ahead one time in 4,000.
LEAD = 6
SEARCHES = 2

Verdict = Literal["regression", "no regression", "inconclusive"]


@dataclass(frozen=True)
class Step:
    """What the pairs have said of the builds at the indexes ``a`` and ``b``."""

    a: int
    b: int
    bot: str
    pairs: int
    slowdown: float
    """The median of the pairs. With 0.25, ``b`` takes a quarter longer than ``a``."""
    lead: int
    """The pairs that said yes, less those that said no."""
    is_clear: bool
    """Whether that lead was enough. If not, the step ran out of pairs."""


class Question(NamedTuple):
    """Is the build at index ``b`` slower than that at ``a``, by more than the share ``margin``?"""

    a: int
    b: int
    margin: float
    lead: int
    """How far one answer has to be ahead of the other."""

    def answer(self, pairs: Sequence[Pair], max_pairs: int) -> Step | None:
        """Each pair has one vote, however far out it is. None asks for another pair."""
        slowdowns = [pair.b.seconds / pair.a.seconds - 1 for pair in pairs]
        lead = sum(1 if slowdown > self.margin else -1 for slowdown in slowdowns)
        is_clear = abs(lead) >= self.lead
        if not is_clear and len(pairs) < max_pairs:
            return None
        median = statistics.median(slowdowns)
        return Step(self.a, self.b, pairs[0].bot, len(pairs), median, lead, is_clear)


@dataclass
class Search:
    """All that a bisection knows, which it passes from each run to the next."""

    last: int
    min_slowdown: float
    good: int
    """The latest build that was found fast."""
    bad: int
    """The earliest build that was found slow. With the verdict "regression", it is the culprit."""
    slowdown: float | None = None
    """From the first build to the last, on the present bot. None until that has been measured."""
    token: int = 0
    """That of the latest lease."""
    lost_bots: int = 0
    failed_searches: int = 0
    verdict: Verdict | None = None
    steps: list[Step] = field(default_factory=list)

    @classmethod
    def among(cls, builds: int, min_slowdown: float) -> "Search":
        return cls(builds - 1, min_slowdown, good=0, bad=builds - 1)

    def question(self) -> Question:
        if self.slowdown is None:
            return Question(0, self.last, self.min_slowdown, VERDICT_LEAD)
        if self.bad - self.good > 1:
            # Halfway between fast and slow leaves the most room for noise on either side.
            return Question(0, (self.good + self.bad) // 2, self.slowdown / 2, LEAD)
        return Question(self.good, self.bad, self.min_slowdown, VERDICT_LEAD)

    def note(self, step: Step) -> None:
        """Take the answer to ``question()``."""
        self.steps.append(step)
        if self.slowdown is None:
            if not step.is_clear:
                self._start_again()
            elif step.lead > 0:
                self.slowdown = step.slowdown
            else:
                self.verdict = "no regression"
        elif self.bad - self.good > 1:
            # A majority will do here, because the confirmation catches a wrong turn.
            self.good, self.bad = (self.good, step.b) if step.lead > 0 else (step.b, self.bad)
        elif step.is_clear and step.lead > 0:
            self.verdict = "regression"
        else:
            self._start_again()

    def note_lost_bot(self) -> None:
        """Keep the range, and measure the slowdown again: its size depends on the machine."""
        self.lost_bots += 1
        self.slowdown = self.verdict = None

    def _start_again(self) -> None:
        self.good, self.bad, self.slowdown = 0, self.last, None
        self.failed_searches += 1
        if self.failed_searches >= SEARCHES:
            self.verdict = "inconclusive"
