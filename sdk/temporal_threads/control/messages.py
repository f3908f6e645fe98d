"""The signal and the query of operators' commands. control.proto defines their contents."""

import re
from collections.abc import Sequence

from google.protobuf.message import DecodeError
from temporalio.api.common.v1 import Payload, Payloads
from temporalio.common import RawValue

from temporal_threads.proto.control_pb2 import ThreadCommand
from temporal_threads.runtime.signals import ValueSignal

COMMAND = ValueSignal("temporal-threads.command", ThreadCommand)
CONTROL_QUERY = "temporal-threads.control"

_PATH = re.compile(r"0(\.[1-9][0-9]{0,17})*")


def pack_arguments(args: Sequence[RawValue]) -> RawValue:
    """Make the one value that a retry carries out of a child workflow's arguments."""
    data = Payloads(payloads=[arg.payload for arg in args]).SerializeToString()
    return RawValue(Payload(metadata={"encoding": b"binary/plain"}, data=data))


def unpack_arguments(value: Payload) -> list[RawValue] | None:
    """Undo ``pack_arguments``. Gives None for any other value."""
    if value.metadata.get("encoding") != b"binary/plain":
        return None
    try:
        return [RawValue(each) for each in Payloads.FromString(value.data).payloads]
    except DecodeError:
        return None


def is_path(text: str) -> bool:
    """Whether ``text`` has the form of a thread's path, such as ``0.2.1``."""
    return _PATH.fullmatch(text) is not None
