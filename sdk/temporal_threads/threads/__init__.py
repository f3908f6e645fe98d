"""The thread tree, its two placements, and what threads share."""
