"""How long the tokens of a fan-out's rate limit may be used. Those that are left then expire."""

LIFE_SECONDS = 1.0
"""No item starts later than this after its token was granted."""

START_SECONDS = 0.25
"""A batch or a single item begins this soon after its grant, or else takes new tokens."""

SLICE_SECONDS = LIFE_SECONDS - START_SECONDS
"""A batch starts no further item after this long."""
