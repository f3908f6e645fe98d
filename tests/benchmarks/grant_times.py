"""When each resource's grants reached their holders. The sandbox passes this module through."""

import time
from collections import defaultdict

from temporalio import workflow

GRANT_TIMES = defaultdict(list)


def note_grant(resource):
    if not workflow.unsafe.is_replaying():
        GRANT_TIMES[resource].append(time.perf_counter())
