"""The threads of one workflow run, and each one's life from start to end."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from temporalio import workflow
from temporalio.exceptions import CancelledError

from temporal_threads import compat
from temporal_threads.errors import ThreadInfo
from temporal_threads.proto.threads_pb2 import ThreadStart
from temporal_threads.runtime import wire
from temporal_threads.runtime.driver import TaskDriver, checkpoint
from temporal_threads.runtime.run import NOWHERE, PLACE, Run, current_run
from temporal_threads.runtime.waiting import WaitQueue, park
from temporal_threads.threads.failures import find_bug, is_cancel, portable, ungroup
from temporal_threads.threads.scope import NONE_YET, Scope, failure_of
from temporal_threads.threads.thread import Thread, ThreadStatus

if TYPE_CHECKING:
    from temporal_threads.threads.cell import Cell
    from temporal_threads.threads.child.link import Link

T = TypeVar("T")

THREAD_HEADER = "temporal-threads-thread"
ENTRYPOINT = ThreadInfo(0, "0", "entrypoint")

# Python 3.11 looks an enum's members up through a slow descriptor.
_RUNNING, _COMPLETED = ThreadStatus.RUNNING, ThreadStatus.COMPLETED

FailureHandler = Callable[[BaseException], Awaitable[Any]]


class Tree:
    """The part of a thread tree that is in this run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.start = wire.header(run.info.headers, THREAD_HEADER, ThreadStart)
        """Set if this workflow is itself a thread of its parent."""
        if run.info.parent is None:
            self.start = None
        start = self.start
        self.root_workflow_id = start.root_workflow_id if start else run.info.workflow_id
        self.failure_types = list(start.failure_types) if start else []
        self.links: dict[str, Link] = {}
        """The running child-workflow threads, by path."""
        self.paused_from_above = False
        self.may_continue = start is None
        """Whether the run method may continue as new. A user's thread would lose its variables."""
        self._telling_links = False
        info = ThreadInfo.at(start.path, start.name) if start else ENTRYPOINT
        self.top: ThreadNode[Any] = ThreadNode(self, info.name, ())
        """The thread of the run method."""
        self.top.number, self.top.known_path = info.number, info.path

    def pauses_changed(self) -> None:
        self.run.open_gates()
        # Once for all the changes of this step: cancelling n threads makes n of them.
        if self.links and not self._telling_links:
            self._telling_links = True
            self.run.loop.call_soon(self._tell_links)

    def _tell_links(self) -> None:
        self._telling_links = False
        for link in self.links.values():
            link.send_pause()


def here() -> Scope:
    """The caller's scope. A handler that calls this becomes a thread."""
    scope: Any = PLACE.get()
    if scope is not NOWHERE:
        thread = scope.thread
        if thread.run.running is not None and thread.run.used and thread.known_path is not None:
            return scope  # type: ignore[no-any-return]
    return _settle_here()


def _settle_here() -> Scope:
    scope = look_here(current_run())
    if scope.thread.known_path is None and not workflow.unsafe.is_read_only():
        scope.occupy()
    return scope


def look_here(run: Run) -> Scope:
    place = PLACE.get()
    return run.part(Tree).top.scope if place is NOWHERE else cast(Scope, place)


def open_scope(action: str) -> Scope:
    """The scope that will own something new."""
    scope = here().nearest_open()
    if scope.closed:
        raise RuntimeError(
            f"cannot {action}: {scope.thread.info} has ended. A bare asyncio task is not waited "
            "for; start it with spawn() or go() instead"
        )
    return scope


class ThreadNode(Thread[T]):
    __slots__ = (
        "_status",
        "background",
        "began",
        "cancel_requested",
        "children",
        "critical",
        "ended_at",
        "error",
        "holds",
        "home",
        "interrupter",
        "known_path",
        "link",
        "name",
        "number",
        "on_end",
        "on_stop",
        "parent",
        "result",
        "run",
        "scope",
        "spawned",
        "spawned_at_cancel",
        "stopping",
        "tree",
        "variables",
        "waiters",
    )

    result: T

    def __init__(self, tree: Tree, name: str, holds: tuple[Any, ...]) -> None:
        self.tree = tree
        self.run = tree.run
        self.name = name
        self.number = 0
        self.known_path: str | None = None
        """None for a handler that is not a thread yet."""
        self.parent: ThreadNode[Any] | None = None
        self.home: Scope | None = None
        """The parent's scope that owns it."""
        self.children: dict[ThreadNode[Any], None] = NONE_YET
        """Those that have not ended."""
        self.spawned = self.spawned_at_cancel = 0
        self.background = False
        """Cancelled at its owner's exit, not waited for."""
        self.critical = False
        """Its failure fails its owner at once."""
        self.cancel_requested = False
        self.stopping = False
        """It is unwinding, so no pause holds it or its descendants."""
        self.interrupter: ThreadNode[Any] | None = None
        """The interrupt handler that it is paused for."""
        self.link: Link | None = None
        self.holds: tuple[Any, ...] = ()
        """Leases that it took without a block."""
        self.variables: Mapping[str, Cell] = NONE_YET
        self.error: BaseException | None = None
        self.waiters: WaitQueue | None = None
        self.on_end: dict[Callable[[], object], None] = {}
        self.on_stop: dict[Callable[[], object], None] = NONE_YET
        self.began = 0.0
        """When, for the observer."""
        self.ended_at = 0.0
        """In workflow time. The history's length can differ on replay, round a local activity."""
        self._status = _RUNNING
        self.scope = Scope(self, None, holds)
        self.scope.strand = TaskDriver(self.run, self.scope)

    def __repr__(self) -> str:
        return f"<Thread {self.path} {self.name!r} {self.status}>"

    @property
    def path(self) -> str:
        return self.known_path or self.tree.top.path

    @property
    def info(self) -> ThreadInfo:
        if self.known_path is None:
            return self.tree.top.info
        return ThreadInfo(self.number, self.known_path, self.name)

    @property
    def workflow_id(self) -> str:
        return self.link.workflow_id if self.link else self.run.info.workflow_id

    @property
    def status(self) -> ThreadStatus:
        if self._status is ThreadStatus.RUNNING and self.run.pauses and self.paused:
            return ThreadStatus.PAUSED
        return self._status

    def set_pending(self, pending: bool) -> None:
        self._status = ThreadStatus.PENDING if pending else ThreadStatus.RUNNING

    def done(self) -> bool:
        return self.ended_at > 0

    @property
    def paused(self) -> bool:
        below = None
        for thread in self.lineage():
            if thread.stopping:
                return False
            if thread.interrupter not in (None, below):
                return True
            below = thread
        return self.tree.paused_from_above and below is self.tree.top

    def paused_for(self, waiter: ThreadNode[Any]) -> bool:
        """Whether it cannot resume before ``waiter`` has ended."""
        above = set(waiter.lineage())
        for thread in self.lineage():
            if thread.stopping:
                return False
            if thread.interrupter in above:
                return thread.interrupter not in self.lineage()
        return False

    def lineage(self) -> Iterator[ThreadNode[Any]]:
        """This thread and its ancestors in this run, nearest first."""
        thread: ThreadNode[Any] | None = self
        while thread is not None:
            yield thread
            thread = thread.parent

    def descendants(self) -> Iterator[ThreadNode[Any]]:
        stack = list(self.children)[::-1]
        while stack:
            thread = stack.pop()
            yield thread
            stack.extend(reversed(thread.children))

    def enter(self, home: Scope) -> None:
        """Become a child of the thread that ``home`` is in."""
        parent = self.parent = home.thread
        parent.spawned += 1
        self.number = parent.spawned
        self.known_path = f"{parent.known_path}.{self.number}"
        if home.closed:
            # A handler that woke after the workflow's last command.
            self.cancel()
            return
        self.home = home
        if parent.children is NONE_YET:
            parent.children = {}
        parent.children[self] = None
        home.add(self)

    def attach(self) -> None:
        if self.known_path is None and not self.scope.closed:
            self.enter(self.tree.top.scope)
            self.run.observer.thread_began(self)

    def start(
        self,
        fn: Callable[..., Awaitable[T]],
        args: Sequence[Any],
        on_failure: FailureHandler | None = None,
    ) -> None:
        self.scope.strand.task = self.run.loop.create_task(self._main(fn, args, on_failure))

    async def _main(
        self, fn: Callable[..., Awaitable[T]], args: Sequence[Any], handler: FailureHandler | None
    ) -> None:
        PLACE.set(self.scope)
        self.run.observer.thread_began(self)
        strand = self.scope.strand
        await strand.drive(self._live(fn, args, handler))
        # Or the task and its context would last for as long as anyone holds this thread.
        del strand.task

    async def _live(
        self, fn: Callable[..., Awaitable[T]], args: Sequence[Any], handler: FailureHandler | None
    ) -> None:
        error = None
        try:
            self.result = await fn(*args)
        except BaseException as raised:
            if not self.run.alive():
                return
            if bug := find_bug(raised, self.tree.failure_types):
                compat.fail_workflow_task(bug)
                return
            error = raised
        scope = self.scope
        if error or scope.members or scope.failed or scope.finalizers or scope.aborted:
            error = await self.close(error)
            if handler and error and not is_cancel(error, requested=False):
                error = await self._recover(handler, portable(error))
        self.end(error)

    async def close(self, error: BaseException | None) -> BaseException | None:
        """The thread's code has raised ``error`` or returned: see its children out."""
        if error is not None:
            error = ungroup(error, self.info)
            if not isinstance(error, workflow.ContinueAsNewError):
                self.stop()
        return await self.scope.close(error)

    async def _recover(self, handle: FailureHandler, error: BaseException) -> BaseException | None:
        """Run ``handle`` as the only child of this failed thread, and take over its outcome."""
        failed_scope = self.scope
        self.scope = Scope(self, None, failed_scope.holds)
        self.scope.strand = failed_scope.strand
        self.stopping = self.cancel_requested
        handler: ThreadNode[T] = ThreadNode(self.tree, name_of(handle), failed_scope.holds)
        handler.enter(self.scope)
        handler.start(handle, (error,))
        handler.on_end[handler.mark_waited_for] = None
        await self.scope.close(None)
        if handler.error is None:
            self.result = handler.result
        elif handler.status is ThreadStatus.CANCELLED:
            workflow.logger.warning(
                "%s failed, and was cancelled before its failure handler ended",
                self.info,
                exc_info=error,
            )
        return handler.error

    def end(self, error: BaseException | None, *, reported: bool = False) -> None:
        """Publish the outcome. A ``reported`` failure has gone to temporalio, not the parent."""
        self.scope.closed = True
        if error is None:
            self._status = _COMPLETED
        elif is_cancel(error, requested=False):
            self._status = ThreadStatus.CANCELLED
            self.error = CancelledError("the thread was cancelled")
        else:
            self._status = ThreadStatus.FAILED
            self.error = portable(error)
        self.ended_at = self.run.loop.time()
        self.run.observer.thread_ended(self)
        if self.home is not None:
            del self.home.thread.children[self]
            failed = error is not None and self._status is ThreadStatus.FAILED and not reported
            self.home.remove(self, failed=failed)
        if self.on_end:
            for callback in self.on_end:
                callback()
            self.on_end.clear()
        while self.waiters and (waiter := self.waiters.claim()):
            future, wake = waiter
            wake(future, self)

    def cancel(self, *, urgent: bool = False) -> None:
        if self.done() or not self.run.alive():
            return
        self.scope.strand.cancel(self, urgent=urgent)
        self.note_cancel()

    def note_cancel(self) -> None:
        self.cancel_requested = True
        self.stop()

    def stop(self) -> None:
        if self.stopping:
            return
        self.stopping = True
        for callback in list(self.on_stop):
            callback()
        if self.run.pauses:
            self.tree.pauses_changed()

    def when_stopping(self, callback: Callable[[], object]) -> None:
        if self.on_stop is NONE_YET:
            self.on_stop = {}
        self.on_stop[callback] = None

    def declare(self, name: str, cell: Cell) -> None:
        self.variables = {**self.variables, name: cell}

    def mark_waited_for(self) -> None:
        if self.home is not None and not self.critical:
            self.home.failed.pop(self, None)

    def queue(self) -> WaitQueue:
        """Where to wait for its end. A waiter's data is called with its future and this thread."""
        if self.waiters is None:
            self.waiters = WaitQueue()
        return self.waiters

    def outcome(self) -> T:
        if self.error is not None:
            raise failure_of([self])
        return self.result

    def __await__(self) -> Generator[Any, None, T]:
        strand = self.run.running
        if self._status is _COMPLETED and strand is not None and not strand.owed:
            return self.result
        return (yield from self.join().__await__())

    async def join(self) -> T:
        checkpoint(self.run)
        if not self.done():
            refuse_deadlock([self])
            refuse_paused([self])
            await park(self.run, [(self.queue(), _wake)])
        return self.outcome()


def _wake(future: asyncio.Future[None], _: ThreadNode[Any]) -> None:
    future.set_result(None)


def refuse_deadlock(threads: Sequence[ThreadNode[Any]]) -> None:
    waiter = here().thread
    above = set(waiter.lineage())
    for thread in threads:
        if thread in above:
            raise RuntimeError(
                f"{waiter.info} cannot wait for {thread.info}: a thread ends only after its "
                "descendants, so a wait for itself or an ancestor would never end"
            )


def refuse_paused(
    threads: Sequence[ThreadNode[Any]], hopeless: Callable[[Iterable[bool]], bool] = any
) -> None:
    """Refuse an interrupt handler's wait for ``any`` or ``all`` of the threads that it pauses."""
    if not threads or not threads[0].run.pauses:
        return
    waiter = here().thread
    stuck = [not thread.done() and thread.paused_for(waiter) for thread in threads]
    if hopeless(stuck):
        raise RuntimeError(
            f"{waiter.info} cannot wait for {threads[stuck.index(True)].info}, which is paused "
            "until this interrupt handler ends: cancel it first, or wait after the interrupt"
        )


def name_of(fn: Callable[..., Any]) -> str:
    named = getattr(fn, "__name__", None) or getattr(getattr(fn, "func", None), "__name__", None)
    return named or type(fn).__name__
