"""Seeing what threads do: the tree, the timeline, labels in the Web UI, traces and metrics."""
