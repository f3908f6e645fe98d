"""The signal and the query of operators' commands. control.proto defines their contents."""

import re
from collections.abc import Sequence

from google.protobuf.message import DecodeError
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.common import RawValue

from temporal_threads.proto.control_pb2 import ThreadCommand
from temporal_threads.runtime import wire
from temporal_threads.runtime.carry_over import memo_for_retry
from temporal_threads.runtime.signals import ValueSignal
from temporal_threads.threads.steering import LatestStart

COMMAND = ValueSignal("temporal-threads.command", ThreadCommand)
CONTROL_QUERY = "temporal-threads.control"

_CARRIED = "temporal-threads-carried"
_PATH = re.compile(r"0(\.[1-9][0-9]{0,17})*")


def pack_start(args: Sequence[RawValue], carried: RawValue | None) -> RawValue:
    """Make the one value of a retry out of what a child workflow's last run started with."""
    packed = Payloads(payloads=[arg.payload for arg in args])
    if carried is not None:
        packed.payloads.add(metadata={_CARRIED: b"1"}, data=carried.payload.data)
    return RawValue(wire.encode_binary(packed))


def unpack_start(value: Payload) -> LatestStart | None:
    """Undo ``pack_start``. Gives None for any other value."""
    if value.metadata.get("encoding") != b"binary/plain":
        return None
    try:
        payloads = list(Payloads.FromString(value.data).payloads)
        has_state = payloads and _CARRIED in payloads[-1].metadata
        memo = memo_for_retry(payloads.pop()) if has_state else {}
    except DecodeError:
        return None
    return LatestStart([*map(RawValue, payloads)], memo=memo)


def is_path(text: str) -> bool:
    """Whether ``text`` has the form of a thread's path, such as ``0.2.1``."""
    return _PATH.fullmatch(text) is not None
