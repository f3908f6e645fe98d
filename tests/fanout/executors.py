"""Worker options with which sync activities run in threads or in another process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

from temporalio.worker import SharedStateManager

from tests.support import LIGHT_RUNNER


@contextmanager
def in_threads(*activities):
    with ThreadPoolExecutor(100) as pool:
        yield {"activities": activities, "activity_executor": pool, "workflow_runner": LIGHT_RUNNER}


@contextmanager
def in_a_process(*activities):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(1, context) as pool:
        yield {
            "activities": activities,
            "activity_executor": pool,
            "max_concurrent_activities": 1,
            "shared_state_manager": SharedStateManager.create_from_multiprocessing(manager),
            "workflow_runner": LIGHT_RUNNER,
        }
