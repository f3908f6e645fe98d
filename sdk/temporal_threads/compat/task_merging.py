"""When a replay merges workflow tasks, and how to prevent that.

temporalio completes a workflow task while a local activity still runs, if the activity is slow or
a query is waiting. Its native core replays that task and the next as one, unless that task or the
one before it has sent a command. The code that started the activity then sees the next task's
events and time, which it did not see at first.

The reverse happens too. A worker that does not have a run in its cache takes such a task and a new
one that only brings updates as one task, which a later replay takes as two.

These are facts of the core, which ``self_check`` cannot try. These tests pin them against a
server: locks/test_split_tasks.py, channels/test_continuing.py and variables/test_merged_tasks.py.
"""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RawValue

# A task's start is followed by its completion and a command. Another whole task adds three events,
# and then the present one is scheduled and started.
_FEWEST_EVENTS_ACROSS_A_TASK = 7


def task_may_be_merged(commanded_at: int | None) -> bool:
    """Whether a replay might merge this workflow task with the next, if it sends no command.

    ``commanded_at`` is the history's length in a task that is known to have sent a command.
    """
    length = workflow.info().get_current_history_length()
    return commanded_at is None or length - commanded_at >= _FEWEST_EVENTS_ACROSS_A_TASK


def record_marker(activity: str, argument: RawValue) -> None:
    """Give this workflow task a command that has no effect, and is not billed.

    A local activity that is cancelled as it starts never runs, but its marker is recorded at once.
    All the local activities of one task are billed as one action, unlike a timer, memo or patch.
    """
    workflow.start_local_activity(
        activity,
        argument,
        result_type=RawValue,
        start_to_close_timeout=timedelta(seconds=1),
        cancellation_type=workflow.ActivityCancellationType.TRY_CANCEL,
    ).cancel()
