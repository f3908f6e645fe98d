"""What has happened at a lock over a stretch of time, read from its histories with no worker.

``runs`` fetches the histories. ``ledger`` follows them, and notes what became of each request.
``reader`` does both for a lock and for those that share its resources. ``usage`` adds up a pool's.
"""
