"""How temporalio keeps the context that the functions of ``temporalio.activity`` read."""

from collections.abc import Callable
from contextvars import Context, copy_context

from temporalio import activity


class ActivityContext:
    """The context of the running activity, from which variants of it can be made.

    The public interceptors cannot do this. They do not reach ``activity.info()`` in a sync
    activity, and ``activity.logger`` keeps the details that it saw first.
    """

    def __init__(self) -> None:
        current = activity._Context.current()
        self._variables = copy_context()
        self._fields = {**vars(current), "_logger_details": None}
        assert current.heartbeat is not None
        self.heartbeat = current.heartbeat
        """The activity's own ``activity.heartbeat``, which also works inside a variant."""
        self.is_cancelled = current.cancelled_event.is_set
        """The same as ``activity.is_cancelled``, and faster."""
        self.in_thread = current.shield_thread_cancel_exception is not None
        """Whether the activity runs in a thread, in which a cancel is raised once."""

    def variant(self, info: Callable[[], activity.Info], heartbeat: Callable[..., None]) -> Context:
        """Copy the context variables, with another ``activity.info`` and ``activity.heartbeat``."""
        # This is done for each item of a batch, and takes a third of the time of a constructor.
        variant = object.__new__(activity._Context)
        variant.__dict__ = self._fields.copy()
        variant.info, variant.heartbeat = info, heartbeat
        variables = self._variables.copy()
        variables.run(activity._current_context.set, variant)
        return variables


def asks_to_complete_async(error: BaseException) -> bool:
    """Whether ``error`` is what ``activity.raise_complete_async()`` raises."""
    return isinstance(error, activity._CompleteAsyncError)
