"""The child workflow that runs one fan-out."""
