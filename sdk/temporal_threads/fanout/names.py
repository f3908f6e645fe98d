"""The names by which the three sides of a fan-out, and those who watch one, know each other."""

WORKFLOW_TYPE = "temporal-threads.fan-out"
ROLE_HEADER = "temporal-threads-fan-out"
"""The header that tells an activity's worker what the activity does in a fan-out."""
