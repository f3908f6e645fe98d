"""Bugs to plant in the library, to show that the fault run notices.

Each plant gives a patch. Starting that raises if the library no longer has what it replaces.
"""

from unittest.mock import patch

from temporal_threads.channels.carry.handlers import HandlerHold
from temporal_threads.channels.signal_channel import SignalChannels
from temporal_threads.locks.in_activity import guard
from temporal_threads.locks.in_workflow import lease
from temporal_threads.locks.in_workflow.hooks import WorkLeases
from temporal_threads.locks.in_workflow.tenure import TaskOrigins
from temporal_threads.locks.recovery import predecessor
from temporal_threads.locks.table import custody, reports
from temporal_threads.locks.table.policies import permits, pool
from temporal_threads.locks.table.policies.permits import PermitPolicy, agreed_permits
from temporal_threads.locks.table.policy import NextGrant
from temporal_threads.proto.locks_pb2 import State

PLANTS = {}


def _plant(make_patch):
    PLANTS[make_patch.__name__.replace("_", "-")] = make_patch
    return make_patch


async def _do_nothing(*args, **options):
    return None


@_plant
def one_too_many():
    """A lock admits one more holder than it has permits."""
    right = PermitPolicy.next_grant

    def wrong(self):
        first = next(iter(self._table.waiters.values()), None)
        if first and len(self._table.holders) == agreed_permits(self._table, first):
            return NextGrant(first)
        return right(self)

    return patch.object(PermitPolicy, "next_grant", wrong)


@_plant
def writer_joins():
    """A writer holds a mutex beside its readers."""
    right = PermitPolicy._fits

    def wrong(self, waiter):
        return all(t.request.shared for t in self._table.holders.values()) or right(self, waiter)

    return patch.object(PermitPolicy, "_fits", wrong)


@_plant
def counts_as_one():
    """A request for several permits takes one."""
    right = permits._shares_of
    return patch.object(permits, "_shares_of", lambda t: min(right(t), permits.MAX_READERS))


@_plant
def keeps_its_size():
    """A semaphore ignores a resize."""
    return patch.object(PermitPolicy, "_resize", lambda self, size: None)


@_plant
def never_drained():
    """A pool ignores a drain."""
    right = pool.member_after

    def wrong(change, before, now):
        return before if change.HasField("drain") else right(change, before, now)

    return patch.object(pool, "member_after", wrong)


@_plant
def amnesia():
    """The successor of a terminated lock workflow forgets who holds the lock."""
    right = predecessor.rebuild_state

    def wrong(*args, **options):
        state = right(*args, **options)
        return State(next_token=state.next_token, members=state.members, pool=state.pool)

    return patch.object(predecessor, "rebuild_state", wrong)


@_plant
def no_guard():
    """An activity runs on after its lease has ended."""
    return patch.object(guard.Guard, "verdict", _do_nothing)


@_plant
def deaf_lock():
    """A lock ignores reports of running work, and moves on after ``grace``."""
    return patch.object(reports, "note", lambda holder, report, now: None)


@_plant
def free_tasks():
    """A bare task may start work after the end of the lease that it was begun under."""
    return patch.object(TaskOrigins, "outlived_by_caller", lambda self: ())


@_plant
def free_children():
    """A child workflow inherits no lease, and its parent's release does not wait for it."""
    return patch.object(WorkLeases, "_apply_to", lambda self, child: False)


@_plant
def handler_lets_go():
    """A lease is released when the handler that took it returns."""
    return patch.object(lease, "passes_to_run", lambda thread, ending: False)


@_plant
def not_carried():
    """A lease with ``carry`` is released at continue-as-new, like any other."""
    return patch.object(lease.WorkflowLease, "_is_carried_at", lambda self, ending: False)


@_plant
def first_run_holds():
    """A lock ends a carried lease when the run that asked for it closes."""
    return patch.object(custody, "note", lambda holder, message: None)


@_plant
def no_hold():
    """Handlers go on changing the state after continue-as-new has taken its arguments."""
    return patch.object(HandlerHold, "_must_hold", lambda self: False)


@_plant
def unread_dropped():
    """A signal channel's unread signals end with the run."""
    return patch.object(SignalChannels, "settle", _do_nothing)


@_plant
def carried_twice():
    """Each signal from the previous run is delivered twice."""
    return _misread_backlog(lambda signals: signals * 2)


@_plant
def carried_backwards():
    """The signals from the previous run are delivered last first."""
    return _misread_backlog(lambda signals: signals[::-1])


@_plant
def full_successor():
    """A rate limit starts with a full bucket after a terminate or a reset."""
    return patch.object(predecessor, "Bucket", lambda starts_empty: State().bucket)


def _misread_backlog(change):
    right = HandlerHold.load

    def wrong(self):
        backlog = self._store.handlers
        backlog.put_back(change(list(backlog.take_ready())))
        right(self)

    return patch.object(HandlerHold, "load", wrong)
