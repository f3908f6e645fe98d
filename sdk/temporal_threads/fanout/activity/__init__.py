"""The part of a fan-out that runs on the workers of its activities."""
