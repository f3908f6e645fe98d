"""The check of a rate limit's promise, which shares no code with its bucket."""

from fractions import Fraction


def worst_excess(grants, *, rate, burst, per=1):
    """Give by how many tokens the fullest window is over burst + rate x t / per.

    Each grant is a time in milliseconds and a count. With 0 or less, the promise was kept.
    """
    # To be exact, this counts in parts of a token, of which a whole number come in a millisecond.
    per_ms, parts = (Fraction(str(rate)) / Fraction(str(per)) / 1000).as_integer_ratio()
    fullest, total, lowest = 0, 0, None
    for at_ms, count in sorted(grants):
        # What a window has beyond its rate is the difference of this figure at its two ends.
        surplus = total - per_ms * at_ms
        lowest = surplus if lowest is None else min(lowest, surplus)
        total += count * parts
        fullest = max(fullest, surplus + count * parts - lowest)
    return Fraction(fullest, parts) - burst
