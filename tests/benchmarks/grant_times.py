"""When each resource's holders entered and left their blocks, on the clock that the server uses.

The sandbox passes this module through.
"""

import time
from collections import defaultdict

from temporalio import workflow

GRANT_TIMES = defaultdict(list)
RELEASE_TIMES = defaultdict(list)


def note_grant(resource):
    _note(GRANT_TIMES[resource])


def note_release(resource):
    _note(RELEASE_TIMES[resource])


def _note(times):
    if not workflow.unsafe.is_replaying():
        times.append(time.time())
