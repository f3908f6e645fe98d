"""Testing workflows on a real Temporal server. The pytest fixtures load by themselves."""

from temporal_threads.client import events as events
from temporal_threads.client.replay import Divergence, ReplayFailed
from temporal_threads.testing.exploring import ExplorationFailed, Trial, explore
from temporal_threads.testing.harness import Harness, WorkflowTaskFailed
from temporal_threads.testing.holding import HeldLock
from temporal_threads.testing.scheduler import Step

__all__ = [
    "Divergence",
    "ExplorationFailed",
    "Harness",
    "HeldLock",
    "ReplayFailed",
    "Step",
    "Trial",
    "WorkflowTaskFailed",
    "explore",
]
