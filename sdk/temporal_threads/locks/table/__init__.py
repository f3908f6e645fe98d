"""Every decision that a lock makes. Nothing in this package does I/O or reads a clock.

``step.LockStateMachine`` turns messages and the time into ``effects``. It keeps a ``table.Table``
of holders and waiters, and the table asks one of the ``policies`` whom to grant.
"""
