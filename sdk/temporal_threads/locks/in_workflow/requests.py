"""Keeps a former name importable, until its user imports ``LockOutbox`` instead."""

from temporal_threads.locks.in_workflow.outbox import LockOutbox

Claims = LockOutbox
