"""The threads of one workflow run: their state, their relations, and finding the caller's."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar, cast

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.exceptions import CancelledError

from temporal_threads.errors import ThreadInfo
from temporal_threads.proto.threads_pb2 import ThreadStart
from temporal_threads.runtime import wire
from temporal_threads.runtime.driver import TaskDriver, WaitForWork, WaitReason, checkpoint
from temporal_threads.runtime.place import current_place
from temporal_threads.runtime.run import Run, current_run
from temporal_threads.runtime.waiting import Notifier, WaitQueue, park
from temporal_threads.threads.cells import Cell
from temporal_threads.threads.failures import is_cancel, portable
from temporal_threads.threads.operator_waits import OperatorWaits
from temporal_threads.threads.scope import Attachment, Scope, collect_failures
from temporal_threads.threads.steering import OperatorWait, Steering
from temporal_threads.threads.thread import Thread, ThreadStatus
from temporal_threads.threads.wording import named

T = TypeVar("T")

THREAD_HEADER = "temporal-threads-thread"
"""On an activity this names the calling thread, and on a child workflow the thread that it is."""
ENTRYPOINT = ThreadInfo(0, "0", "entrypoint")


class LocalTree:
    """The part of a thread tree that is in one workflow run.

    Its ``top`` is the thread of the run method. That is the entrypoint, unless this workflow is
    itself a thread of its parent workflow.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        start = wire.header(run.info.headers, THREAD_HEADER, ThreadStart)
        self.start = start = start if run.info.parent else None
        """What the parent said of this workflow, if it is a child-workflow thread."""
        self.root_workflow_id = start.root_workflow_id if start else run.info.workflow_id
        self.failure_types: Sequence[str] = list(start.failure_types) if start else []
        """The qualified names of the entrypoint's ``failure_exception_types``."""
        self.observer = ThreadObserver()
        self._paused_by_parent = False
        self.run_method_began = False
        self._early_callers: Notifier = WaitQueue()
        self._pause_listeners: list[Callable[[], None]] = []
        self.top: AnyThread = ThreadNode.top_of(
            self, ThreadInfo.at(start.path, start.name) if start else ENTRYPOINT
        )

    def note_run_method_began(self) -> None:
        """Call this just before the run method's first step. Those who wait resume after it."""
        self.run_method_began = True
        self._early_callers.wake_all(None)

    async def wait_for_run_method(self) -> None:
        """Wait until the run method has taken its first step, which the first handlers precede."""
        await park(self.run, [(self._early_callers, None)])

    def observe_with(self, observer: ThreadObserver) -> None:
        self.observer = observer

    @property
    def paused_by_parent(self) -> bool:
        """Whether an interrupt or an operator has paused this whole run, from further up."""
        return self._paused_by_parent

    def set_paused_by_parent(self, paused: bool) -> None:
        was_paused, self._paused_by_parent = self._paused_by_parent, paused
        self.run.part(OperatorWaits).set_paused_by_parent(paused)
        self.note_pause(was_paused, paused)

    def when_pauses_change(self, callback: Callable[[], None]) -> None:
        self._pause_listeners.append(callback)

    def note_pause(self, was_paused: bool, paused: bool) -> None:
        """Count a pause that has begun or ended, and announce it."""
        if paused and not was_paused:
            self.run.pauses.begin()
        elif was_paused and not paused:
            self.run.pauses.end()
        self.announce_pauses()

    def announce_pauses(self) -> None:
        """Have every thread that may have been paused or resumed find out which."""
        self.run.pauses.announce_change()
        for callback in self._pause_listeners:
            callback()


class ThreadNode(Thread[T]):
    """A thread as the library sees it. ``lifecycle`` runs its code.

    A signal or update handler has a node from its start, but joins the tree only when it first
    uses the library. Until then it has no number, nobody waits for it, and it goes by the name
    of the top thread.

    A thread that runs as a child workflow has two nodes. In the parent's run it is an ordinary
    thread that awaits the child. In the child's run it is the top.
    """

    result: T
    """Set once the thread's code has returned."""
    is_failure_handler = False
    _steering: Steering | None = None

    def __init__(
        self,
        tree: LocalTree,
        name: str,
        inherited: tuple[Attachment, ...] = (),
        *,
        background: bool = False,
        critical: bool = False,
        is_handler: bool = False,
        child_workflow_id: str | None = None,
    ) -> None:
        self.tree = tree
        self.run = tree.run
        self.name = name
        self.number = 0
        self.background = background
        """Whether its owner cancels it at exit, instead of waiting for it."""
        self.critical = critical
        """Whether its failure aborts its owner at once."""
        self.is_handler = is_handler
        self.parent: AnyThread | None = None
        self.scope: ThreadScope = Scope(self, inherited)
        """The scope round its whole body."""
        self.child_workflow_id = child_workflow_id
        """Set in the parent's run, if the thread runs as a child workflow."""
        self.spawned = 0
        """How many children it has had."""
        self.spawned_before_cancel = 0
        self.cancel_requested = False
        self.stopping = False
        """Whether it is unwinding, so that no pause holds it or its descendants."""
        self.interrupter: AnyThread | None = None
        """The interrupt handler that it is paused for."""
        self.cells: dict[str, Cell] = {}
        self.restartable: Callable[..., object] | None = None
        """Its function, if that has ``@thread`` and runs in its parent's workflow."""
        self.error: BaseException | None = None
        self.began_at = self.ended_at = 0.0
        """Workflow times, or 0. ``wait_first`` and its relatives order threads by their ends."""
        self._path: str | None = None
        self._interrupted_in_child = False
        self._status = ThreadStatus.RUNNING
        self._owner: ThreadScope | None = None
        self._attachments: tuple[Attachment, ...] = ()
        self._on_end: tuple[Callable[[], object], ...] = ()
        # These are made when they are first needed, which for most threads is never.
        self._running_children: dict[AnyThread, None] | None = None
        self._on_stop: dict[Callable[[], object], None] | None = None
        self._end_waiters: EndWaiters | None = None

    @staticmethod
    def top_of(tree: LocalTree, info: ThreadInfo) -> AnyThread:
        top: AnyThread = ThreadNode(tree, info.name)
        top.number, top._path = info.number, info.path
        top.began_at = tree.run.info.start_time.timestamp()
        return top

    def __repr__(self) -> str:
        return f"<Thread {self.path} {self.name!r} {self.status}>"

    # Who and where it is.

    @property
    def in_tree(self) -> bool:
        """False only for a handler that has not used the library."""
        return self._path is not None

    @property
    def path(self) -> str:
        return self._path or self.tree.top.path

    @property
    def info(self) -> ThreadInfo:
        if self._path is None:
            return self.tree.top.info
        return ThreadInfo(self.number, self._path, self.name)

    @property
    def workflow_id(self) -> str:
        return self.child_workflow_id or self.run.info.workflow_id

    @property
    def can_continue_as_new(self) -> bool:
        return self is self.tree.top or self.restartable is not None

    @property
    def driver(self) -> TaskDriver:
        return self.scope.driver

    def lineage(self) -> Iterator[AnyThread]:
        """Give this thread and its ancestors in this run, the nearest first."""
        thread: AnyThread | None = self
        while thread is not None:
            yield thread
            thread = thread.parent

    def descendants(self) -> Iterator[AnyThread]:
        """Give its descendants in this run that have not ended, each before its children."""
        stack = list(self._running_children or ())[::-1]
        while stack:
            thread = stack.pop()
            yield thread
            stack.extend(reversed(thread._running_children or {}))

    def running_child(self, number: int) -> AnyThread | None:
        return next((each for each in self._running_children or () if each.number == number), None)

    def join_tree(self, owner: ThreadScope) -> None:
        """Become a member of ``owner``, and so a child of the thread that it is in."""
        parent = self.parent = owner.thread
        parent.spawned += 1
        self.number = parent.spawned
        self._path = f"{parent._path}.{self.number}"
        if owner.closed:
            # This is a handler that has woken after the workflow's last command.
            self.cancel()
            return
        self._owner = owner
        parent._children()[self] = None
        owner.add_member(self)

    def _children(self) -> dict[AnyThread, None]:
        if self._running_children is None:
            self._running_children = {}
        return self._running_children

    def become_thread(self) -> None:
        """Make a handler a child of the top thread, unless it is one already or has ended."""
        if self._path is None and not self.scope.closed:
            self.join_tree(self.tree.top.scope)
            self.begin()

    def continue_numbering(self, spawned: int) -> None:
        """Number its next children after those that it had in another run."""
        self.spawned = spawned

    # What features keep on it.

    @property
    def attachments(self) -> tuple[Attachment, ...]:
        """What is attached to the thread itself, and so applies in all of its scopes."""
        return self._attachments

    def attach(self, attachment: Attachment) -> None:
        self._attachments += (attachment,)

    def detach(self, attachment: Attachment) -> None:
        self._attachments = tuple(each for each in self._attachments if each is not attachment)

    def declare(self, name: str, payload: Payload) -> Cell:
        """Take over a variable from another run, which leaves its type unknown."""
        cell = self.cells[name] = Cell(self.path, payload, None)
        return cell

    def find_cell(self, name: str) -> Cell | None:
        """Give the nearest declaration of ``name`` in this run."""
        for owner in (self if self.in_tree else self.tree.top).lineage():
            if name in owner.cells:
                return owner.cells[name]
        return None

    # Its status.

    @property
    def status(self) -> ThreadStatus:
        if self._steering is not None and self.error_to_rescue is not None:
            return ThreadStatus.AWAITING_RESCUE
        if self._status is ThreadStatus.RUNNING and (
            self._interrupted_in_child or self.run.pauses.holds(self.scope)
        ):
            return ThreadStatus.PAUSED
        return self._status

    def set_pending(self, pending: bool) -> None:
        self._status = ThreadStatus.PENDING if pending else ThreadStatus.RUNNING

    def set_interrupted_in_child(self, interrupted: bool) -> None:
        """Note that the thread's child workflow has paused itself for an interrupt, or resumed."""
        self._interrupted_in_child = interrupted

    def done(self) -> bool:
        return self.ended_at > 0

    def begin(self) -> None:
        """Note that the thread's code is about to run. Call this in the thread's own task."""
        self.began_at = self.run.loop.time()
        self.tree.observer.thread_began(self)

    def reopen(self) -> None:
        """Give a thread that has failed a new scope, for its failure handler to run in."""
        self.scope = self.scope.successor()
        self.stopping = self.cancel_requested

    def start_over(self) -> None:
        """Ready a failed thread for a retry. Its children's numbers go on from where they were."""
        self.scope.abandon()
        self.reopen()
        self.cells = {}
        self.steering.retries += 1
        self.steering.set_child_waits(False)

    def end(self, error: BaseException | None, *, reported: bool = False) -> None:
        """Publish the outcome. A ``reported`` failure goes to temporalio, and not to the parent."""
        self.scope.abandon()
        if self._steering is not None:
            self._drop_operators_pause()
            self._steering.set_child_waits(False)
        failed = False
        if error is None:
            self._status = ThreadStatus.COMPLETED
        elif is_cancel(error, requested=False):
            self._status = ThreadStatus.CANCELLED
            self.error = CancelledError("the thread was cancelled")
        else:
            self._status, self.error, failed = ThreadStatus.FAILED, portable(error), True
        self.ended_at = self.run.loop.time()
        self.tree.observer.thread_ended(self)
        if self._owner is not None:
            del self._owner.thread._children()[self]
            self._owner.remove_member(self, failed=failed and not reported)
        for callback in self._on_end:
            callback()
        self._on_end = ()
        while self._end_waiters and (waiter := self._end_waiters.take()):
            future, on_end = waiter
            on_end(future, self)

    def when_ended(self, callback: Callable[[], object]) -> None:
        """Call ``callback`` at the thread's end, before anyone who waits for it is woken."""
        self._on_end += (callback,)

    # Its dealings with operators.

    @property
    def steering(self) -> Steering:
        if self._steering is None:
            self._steering = Steering(self)
        return self._steering

    @property
    def paused_by_operator(self) -> bool:
        """Whether an operator has paused this very thread."""
        return self._steering is not None and self._steering.paused

    @property
    def error_to_rescue(self) -> BaseException | None:
        """Its failure, while that waits for an operator."""
        rescue = self._steering and self._steering.rescue
        return rescue.error if rescue and not self.cancel_requested else None

    @property
    def retries(self) -> int:
        """How often an operator has had it run again."""
        return self._steering.retries if self._steering else 0

    def note_operator_wait(self, kind: OperatorWait, outcome: str | None) -> None:
        """Note that a wait for an operator has ended with ``outcome``, or with None has begun."""
        began = outcome is None
        if outcome is None:
            self.tree.observer.operator_wait_began(self, kind)
        else:
            self.tree.observer.operator_wait_ended(self, kind, outcome)
        if kind == "pause":
            self.tree.note_pause(not began, began)

    def _drop_operators_pause(self) -> None:
        if self.paused_by_operator:
            workflow.logger.warning("%s is stopping, which ends an operator's pause", self.info)
            self.steering.end_pause("cancelled")

    # Pausing.

    @property
    def paused(self) -> bool:
        """Whether it or an ancestor is held. An interrupt's handler is not held by that one."""
        below = None
        for thread in self.lineage():
            if thread.stopping:
                return False
            if thread.interrupter not in (None, below) or thread.paused_by_operator:
                return True
            below = thread
        return self.tree.paused_by_parent and below is self.tree.top

    def paused_until_end_of(self, other: AnyThread) -> bool:
        """Whether it cannot resume before ``other`` has ended."""
        above = set(other.lineage())
        for thread in self.lineage():
            if thread.stopping:
                return False
            if thread.interrupter in above:
                return thread.interrupter not in self.lineage()
        return False

    def set_interrupter(self, handler: AnyThread | None) -> None:
        """Pause the thread and its descendants for ``handler``, or resume them if that is None."""
        was_paused, self.interrupter = self.interrupter is not None, handler
        self.tree.note_pause(was_paused, handler is not None)

    # Cancelling.

    def cancel(self, *, urgent: bool = False) -> None:
        if self.done() or not self.run.alive():
            return
        self.driver.cancel(self, urgent=urgent)
        self.note_cancel_request()

    def note_cancel_request(self) -> None:
        self.cancel_requested = True
        self.begin_stopping()

    def note_first_cancel(self) -> None:
        self.spawned_before_cancel = self.spawned

    def begin_stopping(self) -> None:
        """Note that the thread has been cancelled or has failed, and is about to unwind."""
        if self.stopping:
            return
        self.stopping = True
        self._drop_operators_pause()
        for callback in list(self._on_stop or ()):
            callback()
        if self.run.pauses.count:
            self.tree.announce_pauses()

    def when_stopping(self, callback: Callable[[], object]) -> Callable[[], object]:
        """Call ``callback`` when the thread begins to unwind. Gives what to call to undo this."""
        if self._on_stop is None:
            self._on_stop = {}
        self._on_stop[callback] = None
        return partial(self._on_stop.pop, callback)

    def cancel_as_loser(self) -> None:
        """Cancel a thread that has lost a race. If it fails on its way out, that aborts nobody."""
        self.critical = self.critical and self.done()
        self.cancel()

    # Waiting for it.

    def end_waiters(self) -> EndWaiters:
        """Give the queue in which to wait for the thread's end."""
        if self._end_waiters is None:
            self._end_waiters = WaitQueue()
        return self._end_waiters

    def mark_waited_for(self) -> None:
        """Keep the thread's failure from also failing its owner, unless the thread is critical."""
        if self._owner is not None and not self.critical:
            self._owner.collect_failure(self)

    def outcome(self) -> T:
        """Give the result of a thread that has ended, or raise ``ThreadFailedError``."""
        if self.error is not None:
            raise collect_failures([self])
        return self.result

    async def join(self) -> T:
        with WaitForWork(self.run):
            checkpoint(self.run)
            if not self.done():
                refuse_wait_for_ancestor([self])
                refuse_wait_for_paused([self])
                await park(self.run, [(self.end_waiters(), _wake)], reason=self._reason_to_wait)
        return self.outcome()

    def _reason_to_wait(self) -> WaitReason:
        return WaitReason("threads", named(self.info))


AnyThread = ThreadNode[Any]
"""A thread whose result is of no interest to the code at hand."""
ThreadScope = Scope[AnyThread]
EndWaiters = WaitQueue[Callable[["asyncio.Future[Any]", AnyThread], None], object]
"""Each waiter brings a function. That is called with the waiter's future and the ended thread, and
resolves the future unless the waiter has other threads to wait for."""


class ThreadObserver:
    """Is told when threads begin and end. This one does nothing; ``observe`` replaces it.

    An observer sends no command, wakes no task and draws nothing from ``workflow.random()``.
    """

    def thread_began(self, thread: AnyThread) -> None:
        """This is called in the thread's own task."""

    def thread_ended(self, thread: AnyThread) -> None:
        pass

    def operator_wait_began(self, thread: AnyThread, kind: OperatorWait) -> None:
        pass

    def operator_wait_ended(self, thread: AnyThread, kind: OperatorWait, outcome: str) -> None:
        pass


def scope_of_caller(run: Run) -> ThreadScope:
    """Give the caller's scope, and change nothing. Code in no thread gets the top thread's."""
    return cast("ThreadScope | None", current_place()) or run.part(LocalTree).top.scope


def current_scope() -> ThreadScope:
    """Give the caller's scope. This is a use of the library, so a handler becomes a thread."""
    scope = scope_of_caller(current_run())
    if not scope.thread.in_tree and not workflow.unsafe.is_read_only():
        scope.become_thread()
    return scope


def make_caller_a_thread() -> None:
    """If the caller is a handler, make it a thread, so that its run's end waits for it."""
    if place := current_place():
        place.become_thread()


def owning_scope(action: str) -> ThreadScope:
    """Give the scope that will own a new thread, block or lease. ``action`` is for the error."""
    scope = current_scope().nearest_open()
    if scope.closed:
        raise RuntimeError(
            f"cannot {action}: {scope.thread.info} has ended. A bare asyncio task is not waited "
            "for; start it with spawn() or go() instead"
        )
    return scope


def refuse_wait_for_ancestor(threads: Sequence[AnyThread]) -> None:
    """Raise if the caller is about to wait for itself or for one of its ancestors."""
    waiter = current_scope().thread
    above = set(waiter.lineage())
    for thread in threads:
        if thread in above:
            raise RuntimeError(
                f"{waiter.info} cannot wait for {thread.info}: a thread ends only after its "
                "descendants, so a wait for itself or an ancestor would never end"
            )


def refuse_wait_for_paused(
    threads: Sequence[AnyThread], hopeless_if: Callable[[Iterable[bool]], bool] = any
) -> None:
    """Raise if the caller is an interrupt handler that pauses ``any`` or ``all`` of ``threads``."""
    if not threads or not threads[0].run.pauses.count:
        return
    waiter = current_scope().thread
    stuck = [not thread.done() and thread.paused_until_end_of(waiter) for thread in threads]
    if hopeless_if(stuck):
        raise RuntimeError(
            f"{waiter.info} cannot wait for {threads[stuck.index(True)].info}, which is paused "
            "until this interrupt handler ends: cancel it first, or wait after the interrupt"
        )


def _wake(future: asyncio.Future[Any], _: AnyThread) -> None:
    future.set_result(None)
