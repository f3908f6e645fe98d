"""A fan-out's state as the argument of its workflow."""

from __future__ import annotations

import json

from temporalio.common import RawValue

from temporal_threads.proto.fanout_pb2 import FanOutState
from temporal_threads.runtime import wire


def encode_state(state: FanOutState) -> RawValue:
    """Make the argument from which a run of the fan-out's workflow starts.

    A worker of the first release would ignore the job's version, and all that comes with it. So a
    job that has one goes inside a list. That worker then fails its task, and a newer one takes it.
    """
    argument = wire.encode(state)
    if state.job.version:
        argument.payload.data = b"[%b]" % argument.payload.data
    return argument


def decode_state(argument: RawValue) -> FanOutState:
    """Read what ``encode_state`` has made."""
    read = json.loads(argument.payload.data)
    return wire.decode(read[0] if isinstance(read, list) else read, FanOutState)
