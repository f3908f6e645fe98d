"""Deciding when and how an item runs again, and what it keeps from its earlier attempts."""

from __future__ import annotations

from dataclasses import replace

from temporalio import exceptions, workflow
from temporalio.exceptions import ActivityError, RetryState

from temporal_threads.fanout import values
from temporal_threads.fanout.deaths import shows_death
from temporal_threads.fanout.names import CHECKPOINT_PREFIX
from temporal_threads.fanout.retries import backoff_seconds, retry_delay
from temporal_threads.fanout.sizes import PayloadSizes
from temporal_threads.fanout.values import payload_bytes
from temporal_threads.fanout.workflow.backlog import Backlog, ItemRange
from temporal_threads.proto.fanout_pb2 import BatchResult, EarlierAttempts, FanOutJob
from temporal_threads.runtime.gates import ReplayGate

# Most deaths are no item's fault, so the first only halves the number of items that run at once.
# Each further death divides it by more, because a death also costs the worker's other work.
_FIRST_DIVISOR = 2
_LATER_DIVISOR = 4


class Reruns:
    """The part of the workflow that puts items back in the backlog.

    An item whose worker died is a *suspect*. It runs again among fewer activities after each
    death, and a death costs it an attempt only when it ran with no other.

    In a job that the first release started, the gate is asked only where a command depends on what
    that release did not know.
    """

    def __init__(self, job: FanOutJob, backlog: Backlog, sizes: PayloadSizes) -> None:
        self._job = job
        self._retry = job.work.retry
        self._backlog = backlog
        self._sizes = sizes
        self._peak_running = 0
        self.singly = False
        """Whether the worker that answered last runs only one item of each batch."""
        self.wants_deaths_reported = True
        """False if this run follows the first release, which would not count a reported death."""

    def note_running(self, running: int) -> None:
        """Note how many activities are running, and so might die together."""
        self._peak_running = max(self._peak_running, running)

    def add_unfinished(self, span: ItemRange, batch: BatchResult) -> None:
        """Put back the items that a completed batch has left."""
        rest = span.after(batch.ran)
        self.singly = batch.rate_limited and (self.singly or (bool(rest.items) and self._is_open()))
        if batch.split_to:
            rest = rest.split(batch.split_to)
        elif batch.interrupted and self._is_open():
            checkpoint = values.unpack_indexed(batch.checkpoints).get(rest.first, b"")
            self._retry_at_once(rest.split(), rest.first, checkpoint)
            rest = rest.after(1)
        elif not (batch.ran or batch.version) and span.earlier.charged:
            # A worker of the first release cannot retry items together.
            rest = replace(rest, max_batch=1)
        self._backlog.add(rest)

    def add_retries(self, span: ItemRange, batch: BatchResult) -> None:
        """Put back the failed items to which their batch has granted another attempt."""
        before, checkpoints = span.earlier, values.unpack_indexed(batch.checkpoints)
        for group in batch.retries:
            indexes = [*group.indexes]
            earlier = EarlierAttempts(
                count=before.count + 1,
                charged=before.charged + 1,
                checkpoint=checkpoints.get(indexes[0]),
            )
            if self._job.work.schedule_to_close_seconds:
                earlier.seconds = round(before.seconds + group.ran_seconds + group.delay_seconds, 3)
            due = workflow.time() + group.delay_seconds
            self._backlog.add(ItemRange(indexes, [*map(span.item, indexes)], 0, due, earlier))

    def put_back(self, span: ItemRange, batch: BatchResult) -> None:
        """Put back items whose activity has given up its wait for tokens."""
        if not (failed := batch.handed_back_attempt - 1):
            return self._backlog.add(span)
        before = span.earlier
        earlier = EarlierAttempts(
            count=before.count + failed,
            charged=before.charged + failed,
            seconds=before.seconds + batch.seconds,
            checkpoint=values.unpack_indexed(batch.checkpoints).get(span.first, before.checkpoint),
            crowd=before.crowd,
        )
        self._drop_oversized_checkpoint(span, earlier)
        self._retry_alone(span, span.first, earlier, 0)

    def retry_failed(
        self,
        span: ItemRange,
        index: int,
        error: BaseException,
        checkpoint: bytes = b"",
        seconds: float = 0,
    ) -> bool:
        """Retry an item that failed after ``seconds``, or say that it has no retry.

        This is for threads, and for batches that have left the decision to the workflow.
        """
        before = span.earlier
        delay = retry_delay(self._retry, before.charged, error)
        if delay is None:
            return False
        earlier = EarlierAttempts(count=before.count + 1, charged=before.charged + 1)
        if total := self._job.work.schedule_to_close_seconds:
            earlier.seconds = round(seconds + delay, 3)
            if earlier.seconds >= total and self._is_open():
                return False
        if checkpoint and self._is_open():
            earlier.checkpoint = checkpoint
        self._retry_alone(span, index, earlier, delay)
        return True

    def split(self, span: ItemRange, error: BaseException) -> None:
        """Run the items of a batch that failed as a whole again, in smaller batches."""
        rest, details = span.split(), _last_heartbeat(error)
        owner = _checkpoint_owner(error)
        if owner is not None and owner in span.indexes:
            checkpoint, offset = values.pack(details[1:]), span.indexes.index(owner)
            if len(checkpoint) <= self._sizes.batch and self._is_open():
                self._backlog.add(rest.before(offset))
                self._retry_at_once(rest, owner, checkpoint)
                rest = rest.after(offset + 1)
        self._backlog.add(rest)

    def retry_reported_death(self, span: ItemRange, batch: BatchResult) -> bool:
        """Retry a single item that a worker handed back as a suspect, and say whether it was."""
        if not self._is_open():
            return False
        checkpoint = values.unpack_indexed(batch.checkpoints).get(span.first, b"")
        self._retry_suspect(span, batch.dead_attempt, checkpoint)
        return True

    def retry_if_died(self, span: ItemRange, wrapper: ActivityError) -> bool:
        """Retry a single item whose last attempt died beside others, and say whether it was."""
        error = wrapper.cause
        died = (
            self._job.batched
            and wrapper.retry_state == RetryState.MAXIMUM_ATTEMPTS_REACHED
            and isinstance(error, exceptions.FailureError)
            and error.failure is not None
            and shows_death(error.failure)
        )
        # An item with a single attempt may be unsafe to repeat, so it is not, if it can be helped.
        only_once = self._retry.attempts == 1 and not span.earlier.count
        if not died or only_once or self._ran_apart(span) or not self._is_open():
            return False
        details = _last_heartbeat(error)
        checkpoint = values.pack(details) if details else b""
        attempts = max(self._retry.attempts - span.earlier.charged, 1)
        self._retry_suspect(span, attempts, checkpoint)
        return True

    def _retry_suspect(self, span: ItemRange, dead_attempt: int, checkpoint: bytes) -> None:
        """Retry an item of which the activity's attempt number ``dead_attempt`` has died."""
        before, apart = span.earlier, self._ran_apart(span)
        crowd = self._peak_running // _FIRST_DIVISOR
        if before.crowd:
            crowd = before.crowd // _LATER_DIVISOR
        earlier = EarlierAttempts(
            count=before.count + dead_attempt,
            charged=before.charged + (dead_attempt if apart else dead_attempt - 1),
            seconds=before.seconds,
            checkpoint=checkpoint or before.checkpoint,
            crowd=max(crowd, 1),
        )
        self._drop_oversized_checkpoint(span, earlier)
        # Other items run during the delay, so one that dies without end does not hold them up.
        delay = backoff_seconds(self._retry, earlier.charged - 1) if apart else 0
        self._retry_alone(span, span.first, earlier, delay)

    def _drop_oversized_checkpoint(self, span: ItemRange, earlier: EarlierAttempts) -> None:
        if len(earlier.checkpoint) + len(span.items[0]) > self._sizes.value:
            # The two would not fit in one payload, so the item has to start from nothing.
            earlier.checkpoint = b""

    def _ran_apart(self, span: ItemRange) -> bool:
        return (span.earlier.crowd or self._peak_running) == 1

    def _retry_at_once(self, span: ItemRange, index: int, checkpoint: bytes) -> None:
        """Let one item of ``span`` go on from its checkpoint, at no cost to its attempts."""
        earlier = EarlierAttempts(checkpoint=checkpoint)
        earlier.MergeFrom(span.earlier)
        self._retry_alone(span, index, earlier, 0)

    def _retry_alone(
        self, span: ItemRange, index: int, earlier: EarlierAttempts, delay: float
    ) -> None:
        due = workflow.time() + delay
        self._backlog.add(ItemRange([index], [span.item(index)], 0, due, earlier))

    def _is_open(self) -> bool:
        self.wants_deaths_reported = bool(self._job.version) or ReplayGate.FAN_OUT.is_open()
        return self.wants_deaths_reported


def _last_heartbeat(error: BaseException | None) -> list[bytes]:
    """Give the serialized details of the last heartbeat of an activity that timed out."""
    if not isinstance(error, exceptions.TimeoutError) or error.failure is None:
        return []
    payloads = error.failure.timeout_failure_info.last_heartbeat_details.payloads
    return [payload_bytes(payload) for payload in payloads]


def _checkpoint_owner(error: BaseException) -> int | None:
    """Give the index of the item that sent the last heartbeat of a batch that timed out."""
    if isinstance(error, exceptions.TimeoutError) and error.last_heartbeat_details:
        label = error.last_heartbeat_details[0]
        if isinstance(label, str) and label.startswith(CHECKPOINT_PREFIX):
            index = label.removeprefix(CHECKPOINT_PREFIX)
            return int(index) if index.isdecimal() else None
    return None
