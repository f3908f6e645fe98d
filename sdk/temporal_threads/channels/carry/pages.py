"""The workflow that keeps one page of a backlog which is too large for a memo.

A closed run's history would keep the page only for the namespace's retention period. An open
workflow keeps it for as long as its owner takes to get to it.
"""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue, VersioningBehavior
from temporalio.exceptions import FailureError

from temporal_threads import compat
from temporal_threads.proto.threads_pb2 import BacklogSegment, CarriedSignal, PageAddress
from temporal_threads.runtime import signals, wire
from temporal_threads.runtime.signals import Signal, ValueSignal

WORKFLOW_TYPE = "temporal-threads.signal-page"

FETCH_PAGE = Signal("temporal-threads.fetch-page", PageAddress)
"""The owner asks for the page. The page's workflow sends it once, and ends."""
PAGE = ValueSignal("temporal-threads.page", PageAddress)
PAGE_REMINDER = Signal("temporal-threads.page-reminder", PageAddress)
"""A page checks that its owner is open. One that does not know the page fetches it, to end it."""

_REMINDER_INTERVAL = timedelta(days=1)
_FIRST_RETRY_SECONDS = 1.0


def pack_page(page: Iterable[CarriedSignal]) -> Payload:
    """Make one payload of the signals. It is binary, so that the largest signal still fits."""
    return wire.encode_binary(BacklogSegment(signals=page))


def unpack_page(payload: Payload) -> list[CarriedSignal]:
    return list(BacklogSegment.FromString(payload.data).signals)


async def _keep_page(sent_address: RawValue, page: RawValue) -> None:
    address = wire.decode(sent_address, PageAddress)
    fetches: list[PageAddress] = []
    FETCH_PAGE.listen(fetches.append)
    while not fetches:
        try:
            await workflow.wait_condition(lambda: bool(fetches), timeout=_REMINDER_INTERVAL)
        except TimeoutError:
            try:
                await signals.send(address.owner_id, PAGE_REMINDER.of(address))
            except FailureError as error:
                if compat.says_workflow_not_found(error):
                    return
    pause = _FIRST_RETRY_SECONDS
    while True:
        try:
            return await signals.send(address.owner_id, PAGE.of(address, page.payload))
        except FailureError as error:
            if compat.says_workflow_not_found(error):
                return
        # The owner's run takes no more signals, but its next run will.
        await workflow.sleep(pause)
        pause = min(pause * 2, _REMINDER_INTERVAL.total_seconds())


@workflow.defn(name=WORKFLOW_TYPE, sandboxed=False)
class PageWorkflow:
    """Keeps one page until its owner fetches it, or has closed for good."""

    @workflow.run
    async def run(self, address: RawValue, page: RawValue) -> None:
        await _keep_page(address, page)


@workflow.defn(
    name=WORKFLOW_TYPE, sandboxed=False, versioning_behavior=VersioningBehavior.AUTO_UPGRADE
)
class VersionedPageWorkflow:
    """The same for a versioned worker with no default behaviour, which needs one to be named."""

    @workflow.run
    async def run(self, address: RawValue, page: RawValue) -> None:
        await _keep_page(address, page)
