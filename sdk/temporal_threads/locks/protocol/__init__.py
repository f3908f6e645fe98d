"""The names and payloads that callers and locks agree on. docs/lock-protocol.md is the prose."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from temporal_threads.proto.locks_pb2 import (
    Extend,
    InUse,
    Member,
    Notice,
    Recall,
    Release,
    Request,
    Revoke,
    Start,
    Ticket,
)
from temporal_threads.runtime import wire
from temporal_threads.runtime.durations import MAX_SECONDS
from temporal_threads.runtime.signals import Envelope

VERSION = 1

REQUEST_LOCK_SIGNAL_NAME = "request-lock-event"
ACQUIRE_LOCK_SIGNAL_NAME = "acquire-lock-event"
NOTICE_SIGNAL = "lock-notice-event"
RELEASE_SIGNAL = "release-lock-event"
EXTEND_SIGNAL = "extend-lock-event"
REVOKE_SIGNAL = "revoke-lock-event"
MEMBER_SIGNAL = "pool-member-event"
RECALL_SIGNAL = "recall-loan-event"
IN_USE_SIGNAL = "loan-in-use-event"
STATUS_QUERY = "status"
VALIDITY_MEMO = "temporal-threads.leases"

WORKFLOW_TYPE = "MutexWorkflow"
DEFAULT_TASK_QUEUE = "temporal-threads-locks"
DEFAULT_GRACE_SECONDS = 10
DEFAULT_GO_TIMEOUT_MS = 3_600_000
GO_RELEASE_ARGUMENT = "releaseLock"

# Some SQL set-ups of the server take no longer workflow ID.
_MAX_ID_BYTES = 255
_MAX_MS = int(MAX_SECONDS * 1000)
_MAX_MESSAGE_BYTES = 4096
# With room to go on counting.
_MAX_TOKEN = 2**62
_GO_RELEASE = re.compile(r"unlock-event-([0-9]{1,19})")
_RUN_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

M = TypeVar("M", bound=Message)


class NewerProtocolError(Exception):
    """Not a Temporal failure, so it fails the workflow task and a newer worker can take over."""


@dataclass(frozen=True)
class Address:
    """Which lock."""

    kind: Literal["mutex", "semaphore", "pool"]
    namespace: str
    resource: str

    def __post_init__(self) -> None:
        for name in ("namespace", "resource"):
            if not isinstance(getattr(self, name), str):
                raise TypeError(f"a lock's {name} must be a string, not {getattr(self, name)!r}")

    @property
    def lock_id(self) -> str:
        """The ID of its workflow."""
        return fit(f"{self.kind}:{self.namespace}:{self.resource}")

    @classmethod
    def of(cls, lock_id: str, namespace: str | None) -> Address:
        """The one with this ID, unless that is shortened. An unknown namespace has no colon."""
        kind, _, names = lock_id.partition(":")
        if namespace is None or not names.startswith(f"{namespace}:"):
            namespace = names.partition(":")[0]
        return cls(cast(Any, kind), namespace, names[len(namespace) + 1 :])

    def member(self, name: str) -> Address:
        """The mutex of this pool's member."""
        return Address("mutex", self.namespace, name)


def fit(text: str) -> str:
    """``text`` if a workflow ID can be that, else its beginning and a hash of the whole."""
    raw = text.encode(errors="surrogatepass")
    storable = raw.decode(errors="ignore").replace("\0", "")
    if len(raw) <= _MAX_ID_BYTES and storable == text:
        return text
    head = storable.encode()[: _MAX_ID_BYTES - 65].decode(errors="ignore")
    return f"{head}#{hashlib.sha256(raw).hexdigest()}"


def encode(value: Message | str | int) -> RawValue:
    """Lock messages pass the codec by, so that fleets with different codecs share a lock."""
    return wire.encode(value, clear=True)


def decode(value: object, kind: type[M]) -> M:
    plain = _plain(value)
    # Looked at first: a newer version's message need not even parse.
    version = plain.get("version") if isinstance(plain, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise NewerProtocolError(
            f"a lock message needs protocol version {version}, and this worker has {VERSION}: "
            "upgrade temporal-threads here"
        )
    return wire.decode(plain, kind)


def _plain(value: object) -> Any:
    payload = value.payload if isinstance(value, RawValue) else value
    return json.loads(payload.data) if isinstance(payload, Payload) else value


def release_name(token: int) -> str:
    return f"unlock-event-{token}"


def released_token(signal: str) -> int | None:
    match = _GO_RELEASE.fullmatch(signal)
    return int(match[1]) if match else None


def read_start(args: Sequence[object]) -> tuple[Start, int]:
    """The lock workflow's arguments: our details, and the timeout for Go callers."""
    start = decode(args[3], Start) if len(args) > 3 else Start()
    nanoseconds = _plain(args[2]) if len(args) > 2 else None
    if not isinstance(nanoseconds, int) or nanoseconds <= 0:
        return start, DEFAULT_GO_TIMEOUT_MS
    return start, min(-(-nanoseconds // 1_000_000), _MAX_MS)


def start_args(namespace: str, resource: str, start: Start, go_timeout_ms: int) -> list[RawValue]:
    names = [encode(fit(namespace)), encode(fit(resource))]
    return [*names, encode(go_timeout_ms * 1_000_000), encode(start)]


_Told = Ticket | Release | Extend | Revoke | Member | Recall | InUse | Notice
Signal = _Told | int | str
"""What a lock can be told. A number is the Go protocol's release of that token, and text is a
Go host's grant to a pool."""

_KINDS: dict[str, Any] = {
    RELEASE_SIGNAL: Release,
    EXTEND_SIGNAL: Extend,
    REVOKE_SIGNAL: Revoke,
    MEMBER_SIGNAL: Member,
    RECALL_SIGNAL: Recall,
    IN_USE_SIGNAL: InUse,
    NOTICE_SIGNAL: Notice,
}
_SIGNAL_NAMES: dict[type, str] = {kind: name for name, kind in _KINDS.items()}


def signal_for(message: Message | str, sender: str = "") -> Envelope:
    """The name and arguments that carry it. Text is the name of a release in the Go protocol."""
    if isinstance(message, str):
        return Envelope(message, [encode(GO_RELEASE_ARGUMENT)])
    if isinstance(message, Request):
        return Envelope(REQUEST_LOCK_SIGNAL_NAME, [encode(sender), encode(message)])
    if isinstance(message, Notice) and message.kind == Notice.GRANTED:
        details = [encode(message)] if message.id else []
        return Envelope(ACQUIRE_LOCK_SIGNAL_NAME, [encode(release_name(message.token)), *details])
    return Envelope(_SIGNAL_NAMES[type(message)], [encode(message)])


def read_signal(name: str, args: Sequence[object], go_timeout_ms: int) -> Signal:
    """Raises ``ValueError`` for a malformed one, which includes any that could wedge the lock."""
    if (token := released_token(name)) is not None:
        return token
    if name not in (REQUEST_LOCK_SIGNAL_NAME, ACQUIRE_LOCK_SIGNAL_NAME, *_KINDS):
        raise ValueError("a lock takes no such signal")
    if not args:
        raise ValueError("it has no argument")
    message: _Told
    if name == REQUEST_LOCK_SIGNAL_NAME:
        message = _read_request(args, go_timeout_ms)
    elif name != ACQUIRE_LOCK_SIGNAL_NAME:
        message = decode(args[0], _KINDS[name])
    elif len(args) > 1:
        message = decode(args[1], Notice)
    else:
        return _identifier(_plain(args[0]), "its argument is not a signal's name")
    if message.ByteSize() > _MAX_MESSAGE_BYTES:
        raise ValueError(f"it has more than {_MAX_MESSAGE_BYTES} bytes")
    match message:
        case Member(name=""):
            raise ValueError("the member has no name")
        case Member(remove=False):
            _check_mutex_id(message.mutex_id, "mutex_id")
        case Notice() | Recall():
            _check_mutex_id(message.lock_id, "lock_id")
    if max(getattr(message, field, 0) for field in ("token", "next_token")) > _MAX_TOKEN:
        raise ValueError("its token is too high")
    return message


def _identifier(value: object, complaint: str) -> str:
    if not isinstance(value, str) or not 0 < len(value.encode()) <= 1000:
        raise ValueError(complaint)
    return value


def _check_mutex_id(text: str, field: str) -> None:
    if not text.startswith("mutex:") or fit(text) != text:
        raise ValueError(f"its {field} is not the workflow ID of a mutex")


def _read_request(args: Sequence[object], go_timeout_ms: int) -> Ticket:
    workflow_id = _identifier(_plain(args[0]), "its first argument is not a workflow ID")
    if len(args) == 1:
        request = Request(timeout_ms=go_timeout_ms, grace_ms=DEFAULT_GRACE_SECONDS * 1000)
        return Ticket(workflow_id=workflow_id, request=request)
    request = decode(args[1], Request)
    if request.loan:
        if not request.id or request.run_id or request.timeout_ms or request.permits:
            raise ValueError("a loan needs an id, and has no run_id, timeout or permits")
    elif not request.id or not _RUN_ID.fullmatch(request.run_id):
        raise ValueError("it needs an id and a run_id")
    if max(request.timeout_ms, request.grace_ms) > _MAX_MS:
        raise ValueError("its timeout or grace is over 100 years")
    return Ticket(workflow_id=workflow_id, request=request)
