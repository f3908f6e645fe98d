"""A message addressed to a lock, and the terms that both sides of the local activity share."""

from __future__ import annotations

from typing import assert_never

from temporalio.common import RawValue

from temporal_threads.locks.protocol import VERSION, Address, encode, fit
from temporal_threads.proto.leases_pb2 import Leases
from temporal_threads.proto.locks_pb2 import (
    Custody,
    Deliveries,
    Extend,
    Member,
    Notice,
    Recall,
    Release,
    Report,
    Request,
)

DELIVER_ACTIVITY = "temporal-threads.signal-locks"
DELIVERIES_PER_CALL = 25
"""The most messages that a workflow passes to one call of the local activity."""

UNSERVED_QUEUE = "its workflow is running on the task queue"
"""The start of the refusal for a lock that is on another task queue, which nobody serves."""

Delivery = Deliveries.Delivery


def delivery_of(
    address: Address,
    message: Request | Release | Extend | Member | Recall | Report | Custody,
    lock_id: str = "",
) -> Delivery:
    """Address ``message`` to a lock, with all that is needed to start that lock.

    ``lock_id`` overrides the ID that ``address`` gives. A lock that writes to another lock passes
    it, because a lock knows a long namespace only in its shortened form.
    """
    delivery = Delivery(
        lock_id=lock_id or address.lock_id,
        namespace=fit(address.namespace),
        resource=fit(address.resource),
        pool=address.kind == "pool",
    )
    match message:
        case Request():
            delivery.request.CopyFrom(message)
        case Release():
            delivery.release.CopyFrom(message)
        case Extend():
            delivery.extend.CopyFrom(message)
        case Member():
            delivery.member.CopyFrom(message)
        case Recall():
            delivery.recall.CopyFrom(message)
        case Report():
            delivery.report.CopyFrom(message)
        case Custody():
            delivery.custody.CopyFrom(message)
        case _:
            assert_never(message)
    return delivery


def running_work_notice(lease: Leases.LeaseRef) -> RawValue:
    """Make the notice which tells the holder that work under ``lease`` may outlast its release."""
    return encode(Notice(version=VERSION, kind=Notice.UNQUIET, lock_id=lease.lock_id, id=lease.id))
