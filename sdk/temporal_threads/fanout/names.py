"""The workflow type, header, signals and queries through which the parts of a fan-out talk.

These names are stored in histories, or sent by workers of other versions, so they cannot change.
"""

from temporal_threads.proto.fanout_pb2 import ItemPage, ResultDelivery, ResultReservation
from temporal_threads.runtime.signals import Signal

WORKFLOW_TYPE = "temporal-threads.fan-out"
"""The type of the child workflow that runs a fan-out."""

ROLE_HEADER = "temporal-threads-fan-out"
"""The header that tells an activity's worker what the activity does in a fan-out."""

DELIVERY_SIGNAL = Signal("temporal-threads.delivery", ResultDelivery)
"""The fan-out's workflow sends this to its caller, to hand over results or to ask for items."""

ACKNOWLEDGEMENT_SIGNAL = Signal("temporal-threads.supply", ItemPage)
"""The caller answers each delivery with this, and includes the items that were asked for."""

RESERVATION_SIGNAL = Signal("temporal-threads.claim", ResultReservation, clear=True)
"""An activity asks for room for a large result. It holds no user's value, so it skips the codec."""

RESERVATION_QUERY = "temporal-threads.granted"
"""An activity sends this after its reservation, to learn whether the reservation was granted."""

CHECKPOINT_PREFIX = "item "
"""When an item in a batch heartbeats, its details follow a string of this and its index."""

PROGRESS_QUERY = "temporal-threads.progress"
"""A client sends this to the fan-out's workflow, which answers with a ``ProgressReply``."""
