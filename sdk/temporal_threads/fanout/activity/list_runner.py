"""Running the batch of a ``@per_batch`` function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise, repeat
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from temporal_threads.errors import FanOutError
from temporal_threads.fanout.activity.batch import BatchRunner, UnreadableItem
from temporal_threads.fanout.activity.definition import WorkDefinition
from temporal_threads.fanout.activity.failures import summarize
from temporal_threads.fanout.retries import next_retry
from temporal_threads.proto.fanout_pb2 import BatchRequest, BatchResult

_OUTAGE_ITEMS = 8


class ListRunner(BatchRunner):
    """A batch that calls its function with a list of items, and bisects a list for which it raises.

    The first half goes first, so the settled items are always the first ones of the batch. An error
    costs an item an attempt only if the function returned it for that item, or raised it in a call
    that had no other item.

    The exception is an *outage*: no call has returned, and the first few items have each failed
    alone. Splitting on would only hammer what is down, so the other items spend an attempt
    together. An item's last attempt is always split to the end.
    """

    def __init__(self, definition: WorkDefinition, request: BatchRequest) -> None:
        super().__init__(definition, request)
        self._calls_once = request.rate_limited or request.paced
        """Whether each call must be an activity of its own, so that a rate limit can count it."""
        self._ends = [len(self._items)]
        """Where each list that is still to be tried ends, with the nearest last."""
        self._unreadable: dict[int, Exception] = {}
        """The errors of the items that were left out of the current call, by position."""
        self._last_error: BaseException | None = None
        """What the latest call of several items raised."""
        self._any_returned = False
        self._failed_alone = 0

    def _calls(self) -> Iterator[tuple[Sequence[int], object]]:
        settled = self._outcomes.settled
        while (start := len(settled)) < len(self._items):
            if self._ends[-1] == start:
                self._ends.pop()
            # The items are converted for each call, because an earlier call may have changed them.
            items = [*self._deserialize_items(self._items[start : self._ends[-1]])]
            self._unreadable = {
                position: item.error
                for position, item in enumerate(items, start)
                if type(item) is UnreadableItem
            }
            indexes = self._indexes[start : self._ends[-1]]
            if self._unreadable:
                indexes = [n for at, n in enumerate(indexes, start) if at not in self._unreadable]
                items = [item for item in items if type(item) is not UnreadableItem]
            if items:
                yield indexes, items
            else:
                self._settle(iter(()), 0)
            if self._calls_once or self._should_stop():
                return

    def _call(self, argument: object) -> Any:
        return self._fn(argument, *self._args.for_one_call())

    def _record_return(self, result: object, seconds: float) -> None:
        count, name = self._count_in_call(), self._definition.name
        self._any_returned = True
        if result is None and (self._definition.may_return_none or not self._wants_results):
            return self._settle(repeat(None), seconds)
        if not isinstance(result, Sequence) or isinstance(result, str | bytes | bytearray):
            returned = "None" if result is None else f"a value of type {type(result).__name__}"
        elif len(result) != count:
            returned = f"a list of {len(result):,}"
        else:
            return self._settle(iter(result), seconds)
        raise FanOutError(
            f"{name}() was given a list of {count:,} and returned {returned}: a @per_batch "
            "function's list must have a result or an exception for each item, in their order",
            non_retryable=True,
        )

    def _record_raise(self, error: BaseException, seconds: float) -> None:
        if self._count_in_call() == 1:
            self._settle(iter([error]), seconds)
            return self._retry_rest_if_outage(self._as_failure(error), seconds)
        self._last_error = error
        self._outcomes.log.call_raised(self._count_in_call(), error)
        self._ends.append((len(self._outcomes.settled) + self._ends[-1]) // 2)

    def _retry_rest_if_outage(self, error: Exception, seconds: float) -> None:
        self._failed_alone += 1
        # Each attempt needs more evidence, so a long run of bad items cannot pass for an outage
        # again and again.
        if (
            self._any_returned
            or self._failed_alone < _OUTAGE_ITEMS << self._request.earlier.charged
        ):
            return
        if retry := next_retry(self._request, error, seconds):
            with activity.shield_thread_cancel_exception():
                self._outcomes.retry_rest(retry)

    def _count_in_call(self) -> int:
        assert self._current is not None
        return len(self._current.indexes)

    def _settle(self, outcomes: Iterator[object], seconds: float) -> None:
        """Settle the current list, given a result or an exception for each readable item."""
        # Items that a cancel kept from being recorded would run again, though their work is done.
        with activity.shield_thread_cancel_exception():
            for position in range(len(self._outcomes.settled), self._ends[-1]):
                unreadable = position in self._unreadable
                outcome = self._unreadable[position] if unreadable else next(outcomes)
                if isinstance(outcome, BaseException):
                    self._settle_with_error(outcome, seconds)
                else:
                    self._settle_with_result(outcome, seconds)

    def _describe_rest(self, result: BatchResult) -> None:
        if self._last_error is None:
            return
        settled = len(self._outcomes.settled)
        if not settled:
            # The workflow splits a batch that fails. The error itself might mean something else to
            # the workflow, or be too large to send.
            raise ApplicationError(
                f"{self._definition.name}() raised for a list of several items, which will run "
                f"again in shorter lists: {summarize(self._last_error)}",
                type="BatchFailed",
            )
        bounds = [end for end in self._ends if end > settled]
        result.split_to = max((a - b for a, b in pairwise([*bounds, settled])), default=0)
