"""How often a process heartbeats its proxy. Temporal Cloud bills every heartbeat.

An outage can begin just before a heartbeat is due, so the time between two of them is taken from
the outage that a lease is sure to survive. docs/guides/locks-from-scripts.md has the figures.
"""

_MARGIN_SECONDS = 10.0


def holder_interval(patience: float) -> float:
    """Give the seconds between a holder's heartbeats.

    That is a quarter of its patience, but up to 10 s if that still leaves 10 s for an outage.
    """
    return max(patience / 4, min(_MARGIN_SECONDS, patience - _MARGIN_SECONDS))


def waiter_interval(patience: float, grace: float) -> float:
    """Give the seconds between a waiter's heartbeats.

    The proxy allows for ``patience`` and ``grace`` together, and a waiter has nothing to stop in
    the latter. It cannot be silent for longer, or each dead waiter would hold the queue up in turn.
    """
    return holder_interval(patience) + grace / 2
