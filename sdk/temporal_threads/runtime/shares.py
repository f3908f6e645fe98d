"""How much of each server limit the library lets each kind of work use.

Every figure is a fraction of a limit in ``Limits``. They decide which commands a workflow sends,
so changing one needs a gate: see docs/guides/contributing/compatibility.md.
"""

# In a user's workflow, work is refused in this order as the history fills. Ancestor calls and
# lock requests also apply their share to the number of signals that the run has received.

ANCESTOR_CALLS = 0.8
"""Calls to an ancestor workflow stop first, so that it still has room to finish."""
SPARE_ALLOWANCE = 0.05
"""So much may be reserved for what child workflows are only expected to send on channels."""
LOCK_REQUESTS = 0.9
"""A lock is not asked for unless there is room for its grant, the work and the release."""
NEW_WORK = 0.95
"""Activities, child-workflow threads and fan-outs are refused past this."""
CLEAN_UP = 0.98
"""The clean-up that follows a refusal stops here. The rest is for failing in good order."""
AMPLE_ROOM = 0.92
"""Below this, a clean-up has as much room under ``NEW_WORK`` as the reserve would give it."""

CONCURRENT_MAPS = 0.75
"""Past this, calls of ``parallel_map`` take turns, instead of each reserving room for results."""

PAYLOAD_BEFORE_CODEC = 0.74
"""Of the payload limit. A codec may grow a payload, by a third if it uses base64."""
CARRIED_VARIABLES = 0.5
"""Of the payload limit. The rest of the memo is for leases, unread signals and the user's own."""
COMMAND_BYTES_PER_TASK = 0.5
"""Of the limit on one workflow task's commands. The commands beyond it wait for the next task."""

# A fan-out's own workflow prepares to continue as new at FAN_OUT_RUN_EVENTS or FAN_OUT_RUN_BYTES.
# They are low because it must first run most of the items that it holds, its window, and each of
# those may need an activity of its own, and a retry.

FAN_OUT_RUN_EVENTS = 0.15
FAN_OUT_RUN_BYTES = 0.1
FAN_OUT_WINDOW_ITEMS = 0.04
"""Of the limit on events."""
FAN_OUT_WINDOW_BYTES = 0.1
FAN_OUT_RESULT_BYTES = 0.3
"""Divided among the activities that may run at once, for the results that they have yet to give."""
FAN_OUT_FAILURE_BYTES = 0.08
"""Divided among the running items, which may all fail at once. ``on_failed`` gets a second copy."""
FAN_OUT_SUPERVISION = 0.7
"""Past this, a workflow has its latest child start the fan-out's later leaders in its place."""

# A lock's own workflow compares these with the fullest of its events, bytes and signals.

LOCK_ROLLOVER = 0.5
"""The lock continues as new from here on, unless a Go caller holds it or waits for it."""
LOCK_FORCED_ROLLOVER = 0.8
"""The lock continues as new whoever is in its table."""
