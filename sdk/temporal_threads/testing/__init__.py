"""Testing workflows on a real Temporal server. pytest loads the fixtures automatically."""

from temporal_threads.client import events as events
from temporal_threads.client.replay import Divergence, ReplayFailed
from temporal_threads.testing.exploration import ExplorationFailed, Trial, explore
from temporal_threads.testing.gate import Step
from temporal_threads.testing.harness import Harness
from temporal_threads.testing.holding import HeldLock
from temporal_threads.testing.task_failures import WorkflowTaskFailed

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
