"""The signals between the workflows of one thread tree. threads.proto defines their contents."""

from typing import NamedTuple

from temporalio.api.common.v1 import Payload

from temporal_threads.proto.threads_pb2 import AncestorReply, AncestorRequest, Pause
from temporal_threads.runtime.signals import Signal, ValueSignal

PAUSE = Signal("temporal-threads.pause", Pause)
INTERRUPTED = Signal("temporal-threads.interrupted", Pause)
# These serve every call to an ancestor. Their names are older than that, and are a stored format.
ANCESTOR_REQUEST = ValueSignal("temporal-threads.variable-request", AncestorRequest)
ANCESTOR_REPLY = ValueSignal("temporal-threads.variable-reply", AncestorReply)

NO_VALUE = Payload(metadata={"encoding": b"binary/null"})
"""The second argument of a request or a reply that carries none of the user's values."""

FAILED_STATE_FIELD = "estate"
"""The field of a failure's details that holds a ``FailedThreadState``."""


class Subject(NamedTuple):
    """What a request to an ancestor is about, in the words that errors use."""

    name: str
    advice: str
    """How to make do with fewer requests."""


def subject_of(request: AncestorRequest) -> Subject:
    if request.operation == AncestorRequest.CHANNELS:
        return Subject("a channel", "send fewer values, or give the channel a larger capacity")
    return Subject(f"variable {request.variable!r}", "gather changes and write them less often")
