"""The workflow type, header, signals and queries through which the parts of a fan-out talk.

These names are stored in histories, or sent by workers of other versions, so they cannot change.
"""

from temporal_threads.proto.fanout_pb2 import (
    FanOutCommand,
    FanOutState,
    ItemPage,
    ItemsGivenBack,
    NewLeader,
    Remainder,
    ResultDelivery,
    ResultReservation,
    TokensGranted,
)
from temporal_threads.runtime.signals import Signal

VERSION = 2
"""The version of the jobs that are started now. Those of the first release have none."""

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

GRANT_SIGNAL = Signal("temporal-threads.tokens-granted", TokensGranted, clear=True)
"""A paced activity sends this, so that the workflow knows how many are waiting for tokens."""

PAUSED_QUERY = "temporal-threads.is-paused"
"""A paced activity sends this after a long wait for tokens, to learn whether it should start."""

TIMEOUT_ERROR_TYPE = "temporal-threads.StartToCloseTimeout"
"""The type of the failure of a paced activity that has timed out. Its cause is the timeout."""

GIVE_BACK_SIGNAL = Signal("temporal-threads.give-back", ItemsGivenBack, clear=True)
"""A batch sends this when a slow item has kept it past its slice."""

HAND_OVER_SIGNAL = Signal("temporal-threads.hand-over", FanOutState)
"""A leader sends this to its parent, to have it start the next leader from this state."""

NEW_LEADER_SIGNAL = Signal("temporal-threads.new-leader", NewLeader, clear=True)
"""A new leader sends this to its predecessor and to its parent."""

REMAINDER_SIGNAL = Signal("temporal-threads.remainder", Remainder)
"""A former leader sends this to the leader, with what has come of the items that it still had."""

COMMAND_SIGNAL = Signal("temporal-threads.steer-fan-out", FanOutCommand, clear=True)
"""A client sends this to the leader, to pause or resume the fan-out, or to set its concurrency."""

CHECKPOINT_PREFIX = "item "
"""When an item in a batch heartbeats, its details follow a string of this and its index."""

PROGRESS_QUERY = "temporal-threads.progress"
"""A client sends this to the fan-out's workflow, which answers with a ``ProgressReply``."""
