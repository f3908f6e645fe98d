"""Keeping what has come of the items of one batch, and making a ``BatchResult`` of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from temporalio import activity
from temporalio.common import RawValue

from temporal_threads.fanout import values
from temporal_threads.fanout.activity.definition import WorkDefinition
from temporal_threads.fanout.activity.failures import FailureLog, serialize_error
from temporal_threads.fanout.names import VERSION
from temporal_threads.fanout.retries import Retry, next_retry
from temporal_threads.fanout.shortening import shorten_failures
from temporal_threads.fanout.sizes import VALUE_OVERHEAD, too_large
from temporal_threads.proto.fanout_pb2 import BatchRequest, BatchResult, RetriedItems
from temporal_threads.runtime import wire

# A batch stops once the retries of its items may need this many activities, because the history of
# the fan-out's workflow could not take thousands of those at once.
_MAX_RETRY_ACTIVITIES = 32
# A batch shortens this many failures rather than stop for lack of room. Otherwise an outage with
# large errors would take an activity for each item.
_MIN_FAILURES = 10
# A payload has room for this many times a request's ``outcome_bytes``: see ``PayloadSizes``.
_OUTCOMES_PER_PAYLOAD = 8
# The most that these take in the JSON form of a ``BatchResult``, in bytes.
_INDEX_BYTES = 24
_GROUP_BYTES = 100
_OTHER_FIELDS_BYTES = 1024


@dataclass(slots=True)
class _Failed:
    """A failed attempt at an item."""

    seconds: float
    checkpoint: bytes
    """The packed details of the item's last heartbeat."""
    failure: bytes = b""
    """The serialized failure, unless ``retry`` is set."""
    retry: Retry | None = None


class BatchOutcomes:
    """The results and failures of a batch's items, which are added in the order of the items.

    For a request of version 2 it decides which failed items have another attempt. For one of the
    first release it reports every failure, and the workflow decides.
    """

    def __init__(
        self, definition: WorkDefinition, request: BatchRequest, indexes: Sequence[int]
    ) -> None:
        self._name = definition.name
        self._request = request
        self._indexes = indexes
        self._converter = activity.payload_converter()
        self._value_bytes = request.value_bytes
        self._bytes_left: float = request.outcome_bytes
        # Results that will be combined are not sent, so they only have to be quick to combine.
        self._result_weight = 1 / _OUTCOMES_PER_PAYLOAD if request.combines else 1
        self._failure_count = self._failure_bytes = 0
        self._retry_groups: set[object] = set()
        self.settled: list[bytes | _Failed] = []
        """Each item's serialized result or its failure.

        One append records it, because temporalio can raise a cancel in a sync activity's thread
        between any two statements.
        """
        self.is_full = False
        """Whether the batch should begin no further item, for lack of room to report it."""
        self.busy_seconds = 0.0
        """The time spent in items. With the batch's own costs, a single item would look slow."""
        self.log = FailureLog(every_traceback=not request.version)

    def add_result(self, result: bytes) -> None:
        """Record the next item's serialized result, which is empty if it is not wanted."""
        if result:
            if len(result) > self._value_bytes:
                raise too_large(self._describe("the result"), len(result), self._value_bytes)
            self._use((len(result) + VALUE_OVERHEAD) * self._result_weight)
        self.settled.append(result)

    def add_failure(self, error: Exception, seconds: float, heartbeat: Sequence[object]) -> None:
        """Record that the next item failed after ``seconds``, and its last heartbeat's details."""
        request, index = self._request, self._indexes[len(self.settled)]
        self.log.item_failed(index, error)
        retry = next_retry(request, error, seconds) if request.version else None
        checkpoint = b""
        if heartbeat and (retry or not request.version):
            try:
                checkpoint = self.pack_checkpoint(heartbeat)
            except Exception as refusal:
                if activity.is_cancelled():
                    raise
                # The converter has refused the details, or they are too large.
                error = refusal
                retry = retry and next_retry(request, error, seconds)
        failed = _Failed(seconds, checkpoint, retry=retry)
        if retry:
            self._add_retry_group(_group_of(index, failed))
            self._use(len(checkpoint) + _INDEX_BYTES + VALUE_OVERHEAD)
        else:
            failed.failure = serialize_error(self._converter, error, request.outcome_bytes // 8)
            self._use(len(failed.failure) + len(checkpoint) + 3 * VALUE_OVERHEAD)
            self._use_for_failure(len(failed.failure) + VALUE_OVERHEAD)
            if not request.version:
                self._add_retry_group(index)
        self.settled.append(failed)

    def retry_rest(self, retry: Retry) -> None:
        """Give every unsettled item ``retry``, in another batch than the items that have failed."""
        apart = _Failed(retry.ran_seconds, b"", retry=retry._replace(group=("rest",)))
        self.settled += [apart] * (len(self._indexes) - len(self.settled))

    def pack_checkpoint(self, heartbeat: Sequence[object]) -> bytes:
        """Pack the details of the next item's last heartbeat."""
        if not heartbeat:
            return b""
        packed = values.pack_all(self._converter, heartbeat)
        if len(packed) > (max_size := self._request.outcome_bytes):
            raise too_large(self._describe("the heartbeat"), len(packed), max_size)
        return packed

    def results(self) -> list[bytes]:
        """Give the serialized results of the items that succeeded, if they are wanted."""
        return [each for each in self.settled if type(each) is bytes and each]

    def encode(
        self, result: BatchResult, results: Sequence[bytes], checkpoints: dict[int, bytes]
    ) -> RawValue:
        """Complete ``result`` and give it as a payload, or raise ``LimitError`` if it cannot fit.

        ``checkpoints`` are those of items that are not settled.
        """
        self.log.close()
        request, numbered = self._request, zip(self._indexes, self.settled, strict=False)
        failed = {index: each for index, each in numbered if type(each) is _Failed}
        final = {index: each.failure for index, each in failed.items() if not each.retry}
        kept = {index: each.checkpoint for index, each in failed.items() if each.checkpoint}
        kept.update(checkpoints)
        result.version = min(request.version, VERSION)
        result.ran, result.seconds = len(self.settled), self.busy_seconds
        result.results = values.pack(results)
        result.checkpoints = values.pack([*kept.values()], kept)
        result.retries.extend(_grouped_retries(failed))
        if request.item_options.schedule_to_close_seconds and not request.version:
            result.failure_seconds.extend(each.seconds for each in failed.values())
        return self._with_failures(result, final)

    def _with_failures(self, result: BatchResult, failures: dict[int, bytes]) -> RawValue:
        """Make a payload of ``result`` and ``failures``, which are shortened until they fit."""
        payload_room = self._request.outcome_bytes * _OUTCOMES_PER_PAYLOAD
        retries = sum(_GROUP_BYTES + _INDEX_BYTES * len(each.indexes) for each in result.retries)
        room = payload_room - len(result.results) - len(result.checkpoints) - retries
        room = min(room, self._request.failure_bytes or room)
        result.failures = values.pack(shorten_failures([*failures.values()], room), failures)
        encoded = wire.encode(result)
        # JSON writes bytes as base64, and so grows them by a third.
        size, max_size = len(encoded.payload.data), payload_room * 4 // 3 + _OTHER_FIELDS_BYTES
        if size > max_size:
            # Only a @per_batch call can bring this about, as it settles many items at once.
            what = f"what {self._name}() returned for {result.ran:,} items"
            fix = f"pass a batch_size below {max(result.ran * max_size // size, 2):,}"
            raise too_large(what, size, max_size, fix)
        return encoded

    def _use_for_failure(self, size: int) -> None:
        """Count a final failure, and stop the batch if another like it would not fit."""
        self._failure_bytes += size
        self._failure_count += 1
        no_room = 0 < self._request.failure_bytes < self._failure_bytes + size
        self.is_full |= no_room and self._failure_count >= _MIN_FAILURES

    def _add_retry_group(self, group: object) -> None:
        if group not in self._retry_groups:
            self._retry_groups.add(group)
            self.is_full |= len(self._retry_groups) >= _MAX_RETRY_ACTIVITIES
            self._use(_GROUP_BYTES if self._request.version else 0)

    def _use(self, size: float) -> None:
        self._bytes_left -= size
        if self._bytes_left <= 0:
            self.is_full = True

    def _describe(self, what: str) -> str:
        return f"{what} of {self._name}() for item {self._indexes[len(self.settled)]}"


def _group_of(index: int, failed: _Failed) -> object:
    """Give a key that is the same for items that can share the batch of their next attempt."""
    assert failed.retry is not None
    return index if failed.checkpoint else failed.retry.group


def _grouped_retries(failed: dict[int, _Failed]) -> list[RetriedItems]:
    groups: dict[object, list[tuple[int, Retry]]] = {}
    for index, each in failed.items():
        if each.retry:
            groups.setdefault(_group_of(index, each), []).append((index, each.retry))
    return [
        RetriedItems(
            indexes=sorted(index for index, _ in group),
            delay_seconds=max(retry.delay for _, retry in group),
            ran_seconds=max(retry.ran_seconds for _, retry in group),
        )
        for group in groups.values()
    ]
