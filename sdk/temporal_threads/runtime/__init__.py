"""What every feature is built on: a run's state, cancellation, waiting, budgets and signals.

This package knows of no feature. Its code runs in workflows, so it must be deterministic.
"""
