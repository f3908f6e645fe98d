"""Distributed locks: one workflow for each makes every grant."""
