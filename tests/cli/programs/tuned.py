"""A client factory whose plugin has the task queue and timings that the ``tuned`` fixture sets."""

import json
import os

from temporalio.client import Client

from temporal_threads import ThreadsPlugin
from temporal_threads.runtime.tuning import Tuning


async def connect(**options):
    plugin = ThreadsPlugin(
        lock_task_queue=os.environ["TEST_LOCK_TASK_QUEUE"],
        tuning=Tuning(**json.loads(os.environ["TEST_TUNING"])),
    )
    return await Client.connect(**options, plugins=[plugin])
