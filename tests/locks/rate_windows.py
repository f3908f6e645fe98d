"""The check of a rate limit's promise, which shares no code with its bucket."""

from fractions import Fraction


def worst_excess(grants, *, rate, burst, per=1):
    """Give by how many tokens the fullest window is over burst + rate x t / per.

    Each grant is a time in milliseconds and a count. With 0 or less, the promise was kept.
    """
    per_ms = Fraction(str(rate)) / Fraction(str(per)) / 1000
    worst, total, lowest = -burst, 0, None
    for at_ms, count in sorted(grants):
        # A window's surplus is the difference of this figure at its two ends.
        before = total - per_ms * at_ms
        lowest = before if lowest is None else min(lowest, before)
        total += count
        worst = max(worst, before + count - lowest - burst)
    return worst
