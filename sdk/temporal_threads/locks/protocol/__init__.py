"""The names and payloads that callers and locks agree on, as docs/lock-protocol.md describes."""

from temporal_threads.locks.protocol.address import Address, fit
from temporal_threads.locks.protocol.go import (
    DEFAULT_GO_TIMEOUT_MS,
    GoCallerRelease,
    GoHostGrant,
    GoHostRelease,
    released_token,
)
from temporal_threads.locks.protocol.messages import LockMessage, read_signal, signal_for
from temporal_threads.locks.protocol.names import (
    ACQUIRE_LOCK_SIGNAL_NAME,
    DEFAULT_GRACE_SECONDS,
    DEFAULT_TASK_QUEUE,
    EXTEND_SIGNAL,
    IN_USE_SIGNAL,
    MEMBER_SIGNAL,
    NOTICE_SIGNAL,
    RECALL_SIGNAL,
    RELEASE_SIGNAL,
    REPORT_SIGNAL,
    REQUEST_LOCK_SIGNAL_NAME,
    REVOKE_SIGNAL,
    STATUS_QUERY,
    VALIDITY_MEMO,
    VERSION,
    WORKFLOW_TYPE,
)
from temporal_threads.locks.protocol.payloads import NewerProtocolError, decode, encode
from temporal_threads.locks.protocol.start import has_go_callers_timeout, read_start, start_args

__all__ = [
    "ACQUIRE_LOCK_SIGNAL_NAME",
    "DEFAULT_GO_TIMEOUT_MS",
    "DEFAULT_GRACE_SECONDS",
    "DEFAULT_TASK_QUEUE",
    "EXTEND_SIGNAL",
    "IN_USE_SIGNAL",
    "MEMBER_SIGNAL",
    "NOTICE_SIGNAL",
    "RECALL_SIGNAL",
    "RELEASE_SIGNAL",
    "REPORT_SIGNAL",
    "REQUEST_LOCK_SIGNAL_NAME",
    "REVOKE_SIGNAL",
    "STATUS_QUERY",
    "VALIDITY_MEMO",
    "VERSION",
    "WORKFLOW_TYPE",
    "Address",
    "GoCallerRelease",
    "GoHostGrant",
    "GoHostRelease",
    "LockMessage",
    "NewerProtocolError",
    "decode",
    "encode",
    "fit",
    "has_go_callers_timeout",
    "read_signal",
    "read_start",
    "released_token",
    "signal_for",
    "start_args",
]
