"""One request to a lock, from asking to releasing."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from temporalio import workflow

from temporal_threads import compat
from temporal_threads.locks.delivery.messages import UNSERVED_QUEUE, delivery_of
from temporal_threads.locks.in_workflow.holder import Holder
from temporal_threads.locks.in_workflow.outbox import LockOutbox, next_repeat_seconds
from temporal_threads.locks.protocol import CARRY_VERSION, Address
from temporal_threads.proto.locks_pb2 import Custody, Extend, Notice, Request
from temporal_threads.proto.waits_pb2 import Deadlock
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import RETRY, Unserved, WaitQueue, park

_FIRST_EXTEND_REPEAT_SECONDS = 5
RESET_REASON = "its workflow was reset"


class RequestState(Enum):
    """Where a ``LockRequest`` stands. These are all of its transitions:

    ================= ================================================================ =========
    From              Event                                                            To
    ================= ================================================================ =========
    WAITING           The lock grants it.                                              GRANTED
    WAITING           The lock refuses it, or has a Go worker or none as its host.     CLOSED
    GRANTED           The caller takes the grant, with ``hold``.                       HELD
    GRANTED           The caller takes a rate limit's grant, which is no lease.        CLOSED
    GRANTED           No caller can take the grant, as it is paused or gone.           RELEASING
    WAITING, GRANTED  The lock revokes it, or the workflow is reset.                   RELEASING
    HELD              The lock revokes it, the workflow is reset, or its time is up.   LOST
    any open state    The caller calls ``release``.                                    RELEASING
    any open state    The server refuses the request's first delivery.                 CLOSED
    RELEASING         The release has been sent.                                       CLOSED
    ================= ================================================================ =========

    The *open* states are the first four. No state is entered twice. A request that was carried over
    continue-as-new begins as GRANTED, and one that is being carried stays HELD until its run ends.
    """

    WAITING = auto()
    """The request is on its way to the lock, or in the lock's queue."""
    GRANTED = auto()
    """The grant has come, and the caller has yet to take it."""
    HELD = auto()
    """The caller has the lease."""
    LOST = auto()
    """The lease has ended early. It is still released, to tell the lock that work has stopped."""
    RELEASING = auto()
    """The release is on its way. It also withdraws a request that was not granted."""
    CLOSED = auto()
    """Nothing more is sent or received."""


class AnswerKind(Enum):
    """What became of a request, or of an extension of its lease."""

    GRANTED = auto()
    EXTENDED = auto()
    BUSY = auto()
    """The lock is taken, and the request asked not to queue."""
    QUEUE_FULL = auto()
    TERMS_REFUSED = auto()
    """The lock does not accept the request's terms, such as its number of permits."""
    UNUSABLE = auto()
    """The server refuses to deliver the request, or a Go worker hosts the lock."""
    GRANT_VOID = auto()
    """The grant was made to the run that this one replaced in a reset."""
    DEADLOCK = auto()
    """The request has been chosen to give up, so that the others of its cycle can go on."""


@dataclass(frozen=True)
class LockAnswer:
    """What a caller that waits on a ``LockRequest`` is woken with."""

    kind: AnswerKind
    reason: str = ""
    """The cause of a refusal, as a phrase for an error message."""
    deadlock: Deadlock | None = None


GO_HOSTED = LockAnswer(
    AnswerKind.UNUSABLE,
    "it is hosted by a Go worker, which cannot keep this library's promises: serve its task "
    "queue with ThreadsPlugin, and stop the Go workers that do",
)


@dataclass(frozen=True)
class LeaseCallbacks:
    """How a request reports to whoever took its grant, for as long as the request is open."""

    on_lost: Callable[[str], None]
    """The lease has ended early, for the given reason. This is called at most once."""
    on_extended: Callable[[int], None]
    """The lock has confirmed a deadline, which is given in milliseconds."""
    on_work_may_be_running: Callable[[], None]
    """An activity or a child workflow reports that work under the lease may outlast the release."""


class LockRequest:
    """One request to a lock, and this run's side of the conversation about it.

    It sends the request, its extensions and its release, and repeats those that need an answer
    until they have one. ``RequestState`` lists its states. It is used once: a caller that has to
    ask again makes another request, with another ID.

    It has no timer or signal handler of its own. Its owner passes on the lock's notices and any
    reset, and calls ``check_time`` by each workflow time that is given to ``check_by``.
    """

    def __init__(
        self,
        run: Run,
        holder: Holder,
        address: Address,
        message: Request,
        check_by: Callable[[float], None],
        number: int,
    ) -> None:
        self.number = number
        """A run's requests are numbered in the order in which it made or inherited them."""
        self.custody_number = 0
        """The number of the latest ``Custody`` message that any run has sent for this lease."""
        self._custody_sent: asyncio.Future[None] | None = None
        self._is_inherited = False
        self.holder = holder
        self.address = address
        self.message = message
        self._run = run
        self._outbox = run.part(LockOutbox)
        self._check_by = check_by
        self._state = RequestState.WAITING
        self._grant: Notice | None = None
        self._callbacks: LeaseCallbacks | None = None
        self._waiters: WaitQueue[None, LockAnswer] = WaitQueue()
        self._on_group_grant: Callable[[], None] | None = None
        self._is_used = False
        """Whether the user's code has had the lease."""
        self._is_abandoned = False
        """Whether the lease ended before its holder gave it up."""
        self._on_closed: list[Callable[[], object]] = []
        self._was_reset = False
        self._unanswered: Request | Extend | None = None
        """The message that is repeated at ``_repeat_at``, unless its answer comes first."""
        self._repeat_at = math.inf
        self._repeat_seconds = 0.0
        self._delivery: asyncio.Future[str] | None = None
        """The outcome of the latest message that went by local activity."""
        self._finished: asyncio.Future[None] | None = None
        """Set on leaving the open states, and done once nothing is left in flight."""

    @property
    def state(self) -> RequestState:
        return self._state

    @property
    def is_open(self) -> bool:
        return self._state not in (RequestState.RELEASING, RequestState.CLOSED)

    @property
    def was_granted(self) -> bool:
        return self._grant is not None

    @property
    def grant(self) -> Notice:
        """The lock's grant, with the latest confirmed deadline. The request must have had one."""
        assert self._grant is not None
        return self._grant

    @property
    def holding_run_id(self) -> str:
        """The run that was granted the lease, or that inherited it.

        For a lease from before a reset this is the old run, so whoever looks finds it closed.
        """
        return self._run.info.original_execution_run_id if self._is_inherited else self.grant.run_id

    @property
    def deadline(self) -> float:
        """The workflow time at which the lease expires. It is infinite if there is none."""
        if self._grant is None or not self._grant.deadline_ms:
            return math.inf
        return self._grant.deadline_ms / 1000

    @property
    def next_check(self) -> float:
        """The earliest workflow time at which ``check_time`` has something to do."""
        expiry = self.deadline if self._state is RequestState.HELD else math.inf
        return min(self._repeat_at, expiry)

    def when_closed(self, callback: Callable[[], object]) -> None:
        self._on_closed.append(callback)

    # What the caller does.

    def send(self) -> None:
        """Send the request for the first time."""
        self._repeat_after(self._run.settings.tuning.first_repeat_seconds, self.message)
        self._deliver(self.message, again=False).add_done_callback(self._on_first_delivery)

    def resume(self, grant: Notice, custody_number: int) -> None:
        """Go on from where the previous run left this request, instead of sending it."""
        self._state, self._grant = RequestState.GRANTED, grant
        self.custody_number, self._is_inherited = custody_number, True
        self._is_used = True

    def answer_through(
        self, waiters: WaitQueue[None, LockAnswer], on_granted: Callable[[], None]
    ) -> None:
        """Until ``hold``, the grant goes to ``on_granted``, and other answers to ``waiters``."""
        self._waiters, self._on_group_grant = waiters, on_granted

    async def next_answer(self, deadline: float | None = None) -> LockAnswer | Unserved:
        """Wait for an answer, or for ``TIMED_OUT`` at the workflow time ``deadline``.

        ``RETRY`` means that no answer will come. The request was released or lost, or the caller
        was paused when its grant came.
        """
        return await park(self._run, [(self._waiters, None)], deadline)

    def hold(self, callbacks: LeaseCallbacks) -> None:
        """Take the grant. From now on, the lease's deadline is watched."""
        assert self._state is RequestState.GRANTED
        self._state, self._callbacks = RequestState.HELD, callbacks
        self._is_used = True
        if self._on_group_grant is not None:
            self._waiters = WaitQueue()
        self._check_by(self.deadline)

    def note_unused(self) -> None:
        """Have the release say that nothing was done under the lease."""
        self._is_used = self._is_inherited

    def note_abandoned(self) -> None:
        """Have the release say that the lease was lost."""
        self._is_abandoned = True

    def report_to(self, callbacks: LeaseCallbacks) -> None:
        """Pass a lease that is held to another owner in this run."""
        assert self._state is RequestState.HELD
        self._callbacks = callbacks

    def announce(self, stage: Custody.Stage) -> asyncio.Future[None]:
        """Tell the lock how this run has the carried lease. The future is done once it knows."""
        self.custody_number += 1
        message = Custody(
            version=CARRY_VERSION,
            token=self.grant.token,
            number=self.custody_number,
            run_id=self.holding_run_id,
            stage=stage,
            id=self.message.id,
            mutex_id=self.grant.mutex_id,
        )
        if stage == Custody.HANDED_OVER:
            self._stop_repeating()
        sending = self._send_custody(message, self._custody_sent)
        self._custody_sent = self._run.spawn_system_task(sending)
        return self._custody_sent

    def extend(self, seconds: float) -> float:
        """Ask for more time, on top of any already asked for. Give the deadline asked for.

        If the deadline was deferred and has not been set, the time counts from now.
        """
        latest = self._unanswered if isinstance(self._unanswered, Extend) else self.grant
        from_ms = latest.deadline_ms or workflow.time_ns() // 1_000_000
        deadline_ms = from_ms + math.ceil(seconds * 1000)
        message = self.holder.extend_message(self.message.id, deadline_ms)
        self._repeat_after(_FIRST_EXTEND_REPEAT_SECONDS, message)
        self._run.spawn_system_task(self._outbox.signal(self.address, message))
        return deadline_ms / 1000

    async def report_running_work(self, wait_for_end: Callable[[], Awaitable[object]]) -> None:
        """Have the lock wait for the work under a lost lease, and not only for its grace period."""
        if self._was_reset:
            # The work belongs to the old run, which has closed.
            return
        report = partial(self.holder.report_message, self.message.id)
        await self._outbox.signal(self.address, report(stopped=False))
        await wait_for_end()
        # The release usually follows at once and ends the report, but code can swallow its cancel.
        await compat.loop_idle()
        if self.is_open:
            await self._outbox.signal(self.address, report(stopped=True))

    def release(self, *, work_may_be_running: bool = False) -> asyncio.Future[None]:
        """Release the lease or withdraw the request. The future is done once that has been sent.

        With ``work_may_be_running``, the lock waits out the grace period before it moves on. If
        the request is no longer open, this only gives the future.
        """
        if self._finished is None:
            self._state = RequestState.RELEASING
            self._stop_repeating()
            self._waiters.wake_all(RETRY)
            self._finished = self._run.spawn_system_task(self._send_release(work_may_be_running))
        return self._finished

    def close_without_release(self) -> asyncio.Future[None]:
        """Take a rate limit's grant. The future is done once nothing is left in flight."""
        self.refuse(LockAnswer(AnswerKind.GRANTED))
        assert self._finished is not None
        return self._finished

    # What happens to the request.

    def on_notice(self, notice: Notice) -> None:
        """Act on a notice that names this request."""
        if not self.is_open:
            return
        if notice.kind == Notice.REVOKED:
            self._lose(notice.reason)
        elif notice.kind == Notice.UNQUIET:
            if self._callbacks is not None:
                self._callbacks.on_work_may_be_running()
        elif self._state is RequestState.WAITING:
            if notice.kind == Notice.GRANTED:
                self._on_granted(notice)
            else:
                self.refuse(_refusal_in(notice))
        elif notice.kind == Notice.EXTENDED and notice.token == self.grant.token:
            self._on_extended(notice)

    def refuse(self, answer: LockAnswer) -> None:
        """Close a request that the lock does not have, so that there is nothing to release."""
        if not self.is_open:
            return
        if self._delivery is not None and not self._delivery.done():
            # A run must not end while its local activity is still running.
            self._finished = self._run.spawn_system_task(self._wait_for_delivery())
        else:
            self._finished = self._run.loop.create_future()
            self._finished.set_result(None)
        self._close()
        self._waiters.wake_all(answer)

    def turn_away(self, answer: LockAnswer) -> None:
        """Wake a caller that is still waiting with a refusal of this run's own. It withdraws."""
        if self._state is RequestState.WAITING:
            self._waiters.wake_all(answer)

    def on_reset(self) -> None:
        """Give up the request, which the lock knows only as the old run's."""
        self._was_reset = True
        if self._callbacks is None:
            self._run.spawn_system_task(self._withdraw_after_reset())
        else:
            self._lose(RESET_REASON)

    def check_time(self, now: float) -> None:
        """End the lease if its deadline has passed, or else repeat a message that is overdue."""
        if self._state is RequestState.HELD and now >= self.deadline:
            self._lose("its unlock_timeout passed")
        elif self._unanswered is not None and now >= self._repeat_at:
            # The lock workflow may have been terminated, and only a signal starts its successor.
            self._repeat_after(next_repeat_seconds(self._repeat_seconds), self._unanswered)
            # A repeat of a message that has yet to leave would only lengthen the outbox's queue.
            unsent = self._delivery is not None and not self._delivery.done()
            if not unsent or not ReplayGate.LEASES.is_open():
                self._deliver(self._unanswered, again=True).add_done_callback(self._on_repeat)

    def _on_first_delivery(self, refusal: asyncio.Future[str]) -> None:
        if not refusal.cancelled() and (reason := refusal.result()):
            if not reason.startswith(UNSERVED_QUEUE):
                reason = f"the server refused the request: {reason}"
            self.refuse(LockAnswer(AnswerKind.UNUSABLE, reason))

    def _on_repeat(self, refusal: asyncio.Future[str]) -> None:
        # Any other refusal of a repeat can pass, and the lock still has the request.
        reason = "" if refusal.cancelled() else refusal.result()
        if self._state is RequestState.WAITING and reason.startswith(UNSERVED_QUEUE):
            self.refuse(LockAnswer(AnswerKind.UNUSABLE, reason))

    def _on_granted(self, grant: Notice) -> None:
        self._state, self._grant = RequestState.GRANTED, grant
        self._stop_repeating()
        # The delay of one step lets an interrupt from the same workflow task pause the caller.
        self._run.loop.call_soon(self._offer_grant)

    def _offer_grant(self) -> None:
        if self._was_reset:
            self._waiters.wake_all(LockAnswer(AnswerKind.GRANT_VOID, RESET_REASON))
        elif self._on_group_grant is not None:
            self._on_group_grant()
        elif not self._waiters.wake_one(LockAnswer(AnswerKind.GRANTED), pass_over_paused=True):
            # A paused caller must not keep others from the lock. It asks again when it resumes.
            self.release()

    def _on_extended(self, notice: Notice) -> None:
        had_deadline = self.grant.deadline_ms > 0
        self.grant.deadline_ms = max(self.grant.deadline_ms, notice.deadline_ms)
        if not had_deadline and self.message.deadline_deferred:
            self._check_by(self.deadline)
        asked = self._unanswered
        if isinstance(asked, Extend) and asked.deadline_ms <= notice.deadline_ms:
            self._stop_repeating()
        if self._callbacks is not None:
            self._callbacks.on_extended(self.grant.deadline_ms)
        self._waiters.wake_all(LockAnswer(AnswerKind.EXTENDED, notice.reason))

    def _lose(self, reason: str) -> None:
        if self._state is RequestState.HELD:
            assert self._callbacks is not None
            self._state, self._is_abandoned = RequestState.LOST, True
            self._stop_repeating()
            self._callbacks.on_lost(reason)
            self._waiters.wake_all(RETRY)
        elif self._state in (RequestState.WAITING, RequestState.GRANTED):
            # No code has run under this request, so its caller can simply ask again.
            self.release()

    async def _withdraw_after_reset(self) -> None:
        # The reset may have copied a grant from the old run. Let that reach the caller first.
        await compat.loop_idle()
        self.release()

    def _close(self) -> None:
        self._state = RequestState.CLOSED
        for callback in self._on_closed:
            callback()
        self._on_closed.clear()

    # Sending.

    def _repeat_after(self, seconds: float, message: Request | Extend | None) -> None:
        self._unanswered, self._repeat_seconds = message, seconds
        self._repeat_at = workflow.time() + seconds
        self._check_by(self._repeat_at)

    def _stop_repeating(self) -> None:
        self._repeat_after(math.inf, None)

    def _deliver(self, message: Request | Extend, *, again: bool) -> asyncio.Future[str]:
        delivery = delivery_of(self.address, message)
        delivery.again = again
        self._delivery = self._outbox.deliver_apart(delivery)
        return self._delivery

    async def _wait_for_delivery(self) -> None:
        if self._delivery is not None and not self._delivery.done():
            await asyncio.wait([self._delivery])

    async def _send_custody(self, message: Custody, earlier: asyncio.Future[None] | None) -> None:
        refusal = await self._outbox.signal(self.address, message)
        if refusal and message.stage == Custody.HANDED_OVER:
            # The lock will take this run's close for the end of the lease.
            self._lose(f"its lock could not be told of continue-as-new: {refusal}")
        # A run must not end while its local activity is still running.
        await self._wait_for_delivery()
        if earlier is not None and not earlier.done():
            await asyncio.wait([earlier])

    async def _send_release(self, work_may_be_running: bool) -> None:
        # Without this wait, the release could reach the lock before the request does.
        await self._wait_for_delivery()
        message = self.holder.release_message(
            self.message.id, work_may_be_running=work_may_be_running
        )
        message.unused = not self._is_used
        if self._is_used:
            # Work that was lost track of, as when its worker died, may have stopped half done.
            is_lost = self._is_abandoned or work_may_be_running
            message.outcome = Notice.LOST if is_lost else Notice.RELEASED
        others_wait = self._grant is not None and self._grant.contended
        await self._outbox.signal(self.address, message, hurry=others_wait)
        if self._custody_sent is not None and not self._custody_sent.done():
            await asyncio.wait([self._custody_sent])
        self._close()


def _refusal_in(notice: Notice) -> LockAnswer:
    """Translate a notice that answers a waiting request with anything but a grant."""
    if notice.kind == Notice.GO_HOSTED:
        return GO_HOSTED
    kinds = {Notice.BUSY: AnswerKind.BUSY, Notice.QUEUE_FULL: AnswerKind.QUEUE_FULL}
    return LockAnswer(kinds.get(notice.kind, AnswerKind.TERMS_REFUSED), notice.reason)
