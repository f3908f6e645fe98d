"""A message addressed to a lock, and the terms that both sides of the local activity share."""

from __future__ import annotations

from typing import assert_never

from temporal_threads.locks.protocol import Address, fit
from temporal_threads.proto.locks_pb2 import Deliveries, Extend, Member, Recall, Release, Request

DELIVER_ACTIVITY = "temporal-threads.signal-locks"
DELIVERIES_PER_CALL = 25
"""The most messages that a workflow passes to one call of the local activity."""

Delivery = Deliveries.Delivery


def delivery_of(
    address: Address, message: Request | Release | Extend | Member | Recall, lock_id: str = ""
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
        case _:
            assert_never(message)
    return delivery
