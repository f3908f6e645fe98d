"""The one reader of lock state, for code outside workflows.

``query`` asks one lock for its table. ``holders`` finds who really holds a lock, by following a
pool's loan. ``reader`` does both even when no worker answers, by reading the lock's history.
``summary`` turns such a reading into the plain values of ``results``.
"""
