"""Testing workflows on a real Temporal server. The pytest fixtures load by themselves."""

from temporal_threads.testing.harness import Harness, WorkflowTaskFailed

__all__ = ["Harness", "WorkflowTaskFailed"]
