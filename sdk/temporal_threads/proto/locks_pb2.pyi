from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("version", "id", "run_id", "timeout_ms", "grace_ms", "only_if_free", "permits", "labels", "loan", "holder", "carry", "shared", "priority", "count", "deadline_deferred", "group", "resize", "rate")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    GRACE_MS_FIELD_NUMBER: _ClassVar[int]
    ONLY_IF_FREE_FIELD_NUMBER: _ClassVar[int]
    PERMITS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LOAN_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    CARRY_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_DEFERRED_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    RESIZE_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    version: int
    id: str
    run_id: str
    timeout_ms: int
    grace_ms: int
    only_if_free: bool
    permits: int
    labels: _containers.ScalarMap[str, str]
    loan: bool
    holder: str
    carry: bool
    shared: bool
    priority: int
    count: int
    deadline_deferred: bool
    group: Group
    resize: Resize
    rate: Rate
    def __init__(self, version: _Optional[int] = ..., id: _Optional[str] = ..., run_id: _Optional[str] = ..., timeout_ms: _Optional[int] = ..., grace_ms: _Optional[int] = ..., only_if_free: bool = ..., permits: _Optional[int] = ..., labels: _Optional[_Mapping[str, str]] = ..., loan: bool = ..., holder: _Optional[str] = ..., carry: bool = ..., shared: bool = ..., priority: _Optional[int] = ..., count: _Optional[int] = ..., deadline_deferred: bool = ..., group: _Optional[_Union[Group, _Mapping]] = ..., resize: _Optional[_Union[Resize, _Mapping]] = ..., rate: _Optional[_Union[Rate, _Mapping]] = ...) -> None: ...

class Rate(_message.Message):
    __slots__ = ("rate", "per_seconds", "burst")
    RATE_FIELD_NUMBER: _ClassVar[int]
    PER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BURST_FIELD_NUMBER: _ClassVar[int]
    rate: float
    per_seconds: float
    burst: int
    def __init__(self, rate: _Optional[float] = ..., per_seconds: _Optional[float] = ..., burst: _Optional[int] = ...) -> None: ...

class NamedRate(_message.Message):
    __slots__ = ("namespace", "name", "terms")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    namespace: bytes
    name: bytes
    terms: Rate
    def __init__(self, namespace: _Optional[bytes] = ..., name: _Optional[bytes] = ..., terms: _Optional[_Union[Rate, _Mapping]] = ...) -> None: ...

class Takes(_message.Message):
    __slots__ = ("version", "withdrawals", "requests")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWALS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    version: int
    withdrawals: _containers.RepeatedCompositeFieldContainer[Release]
    requests: _containers.RepeatedCompositeFieldContainer[Request]
    def __init__(self, version: _Optional[int] = ..., withdrawals: _Optional[_Iterable[_Union[Release, _Mapping]]] = ..., requests: _Optional[_Iterable[_Union[Request, _Mapping]]] = ...) -> None: ...

class TakeAnswers(_message.Message):
    __slots__ = ("notices", "bucket")
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    notices: _containers.RepeatedCompositeFieldContainer[Notice]
    bucket: Bucket
    def __init__(self, notices: _Optional[_Iterable[_Union[Notice, _Mapping]]] = ..., bucket: _Optional[_Union[Bucket, _Mapping]] = ...) -> None: ...

class Bucket(_message.Message):
    __slots__ = ("terms", "full_at_ns", "last_grant_ms", "starts_empty", "receipts", "seen_ms")
    TERMS_FIELD_NUMBER: _ClassVar[int]
    FULL_AT_NS_FIELD_NUMBER: _ClassVar[int]
    LAST_GRANT_MS_FIELD_NUMBER: _ClassVar[int]
    STARTS_EMPTY_FIELD_NUMBER: _ClassVar[int]
    RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    SEEN_MS_FIELD_NUMBER: _ClassVar[int]
    terms: Rate
    full_at_ns: int
    last_grant_ms: int
    starts_empty: bool
    receipts: _containers.RepeatedCompositeFieldContainer[Receipt]
    seen_ms: int
    def __init__(self, terms: _Optional[_Union[Rate, _Mapping]] = ..., full_at_ns: _Optional[int] = ..., last_grant_ms: _Optional[int] = ..., starts_empty: bool = ..., receipts: _Optional[_Iterable[_Union[Receipt, _Mapping]]] = ..., seen_ms: _Optional[int] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("key", "count", "at_ms", "full_at_ns", "uncollected")
    KEY_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    AT_MS_FIELD_NUMBER: _ClassVar[int]
    FULL_AT_NS_FIELD_NUMBER: _ClassVar[int]
    UNCOLLECTED_FIELD_NUMBER: _ClassVar[int]
    key: str
    count: int
    at_ms: int
    full_at_ns: int
    uncollected: bool
    def __init__(self, key: _Optional[str] = ..., count: _Optional[int] = ..., at_ms: _Optional[int] = ..., full_at_ns: _Optional[int] = ..., uncollected: bool = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("id", "index", "size", "same", "across_runs")
    ID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SAME_FIELD_NUMBER: _ClassVar[int]
    ACROSS_RUNS_FIELD_NUMBER: _ClassVar[int]
    id: str
    index: int
    size: int
    same: _containers.RepeatedScalarFieldContainer[str]
    across_runs: bool
    def __init__(self, id: _Optional[str] = ..., index: _Optional[int] = ..., size: _Optional[int] = ..., same: _Optional[_Iterable[str]] = ..., across_runs: bool = ...) -> None: ...

class Resize(_message.Message):
    __slots__ = ("permits",)
    PERMITS_FIELD_NUMBER: _ClassVar[int]
    permits: int
    def __init__(self, permits: _Optional[int] = ...) -> None: ...

class Custody(_message.Message):
    __slots__ = ("version", "token", "number", "run_id", "stage", "closed", "id", "mutex_id")
    class Stage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CLAIMED: _ClassVar[Custody.Stage]
        HANDED_OVER: _ClassVar[Custody.Stage]
        UNCLAIMED: _ClassVar[Custody.Stage]
    CLAIMED: Custody.Stage
    HANDED_OVER: Custody.Stage
    UNCLAIMED: Custody.Stage
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    MUTEX_ID_FIELD_NUMBER: _ClassVar[int]
    version: int
    token: int
    number: int
    run_id: str
    stage: Custody.Stage
    closed: bool
    id: str
    mutex_id: str
    def __init__(self, version: _Optional[int] = ..., token: _Optional[int] = ..., number: _Optional[int] = ..., run_id: _Optional[str] = ..., stage: _Optional[_Union[Custody.Stage, str]] = ..., closed: bool = ..., id: _Optional[str] = ..., mutex_id: _Optional[str] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("version", "id", "run_id", "unquiet", "next_token", "outcome", "unused")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    UNQUIET_FIELD_NUMBER: _ClassVar[int]
    NEXT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    UNUSED_FIELD_NUMBER: _ClassVar[int]
    version: int
    id: str
    run_id: str
    unquiet: bool
    next_token: int
    outcome: Notice.Outcome
    unused: bool
    def __init__(self, version: _Optional[int] = ..., id: _Optional[str] = ..., run_id: _Optional[str] = ..., unquiet: bool = ..., next_token: _Optional[int] = ..., outcome: _Optional[_Union[Notice.Outcome, str]] = ..., unused: bool = ...) -> None: ...

class Extend(_message.Message):
    __slots__ = ("version", "id", "run_id", "deadline_ms")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_MS_FIELD_NUMBER: _ClassVar[int]
    version: int
    id: str
    run_id: str
    deadline_ms: int
    def __init__(self, version: _Optional[int] = ..., id: _Optional[str] = ..., run_id: _Optional[str] = ..., deadline_ms: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("version", "id", "run_id", "reporter", "what", "lasts_ms", "stopped")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    REPORTER_FIELD_NUMBER: _ClassVar[int]
    WHAT_FIELD_NUMBER: _ClassVar[int]
    LASTS_MS_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    version: int
    id: str
    run_id: str
    reporter: str
    what: str
    lasts_ms: int
    stopped: bool
    def __init__(self, version: _Optional[int] = ..., id: _Optional[str] = ..., run_id: _Optional[str] = ..., reporter: _Optional[str] = ..., what: _Optional[str] = ..., lasts_ms: _Optional[int] = ..., stopped: bool = ...) -> None: ...

class Revoke(_message.Message):
    __slots__ = ("version", "token", "reason", "force")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    version: int
    token: int
    reason: str
    force: bool
    def __init__(self, version: _Optional[int] = ..., token: _Optional[int] = ..., reason: _Optional[str] = ..., force: bool = ...) -> None: ...

class HolderClosed(_message.Message):
    __slots__ = ("version", "tokens", "places")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    version: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    places: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, version: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., places: _Optional[_Iterable[int]] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("version", "name", "labels", "remove", "mutex_id", "drain", "restore")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    REMOVE_FIELD_NUMBER: _ClassVar[int]
    MUTEX_ID_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    version: int
    name: str
    labels: _containers.ScalarMap[str, str]
    remove: bool
    mutex_id: str
    drain: Drain
    restore: bool
    def __init__(self, version: _Optional[int] = ..., name: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., remove: bool = ..., mutex_id: _Optional[str] = ..., drain: _Optional[_Union[Drain, _Mapping]] = ..., restore: bool = ...) -> None: ...

class Drain(_message.Message):
    __slots__ = ("by", "reason", "at_ms")
    BY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    AT_MS_FIELD_NUMBER: _ClassVar[int]
    by: str
    reason: str
    at_ms: int
    def __init__(self, by: _Optional[str] = ..., reason: _Optional[str] = ..., at_ms: _Optional[int] = ...) -> None: ...

class Members(_message.Message):
    __slots__ = ("version", "members", "unknown")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    version: int
    members: _containers.RepeatedCompositeFieldContainer[Member]
    unknown: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, version: _Optional[int] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., unknown: _Optional[_Iterable[str]] = ...) -> None: ...

class Recall(_message.Message):
    __slots__ = ("version", "lock_id", "id", "contended", "place")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LOCK_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    CONTENDED_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    version: int
    lock_id: str
    id: str
    contended: bool
    place: int
    def __init__(self, version: _Optional[int] = ..., lock_id: _Optional[str] = ..., id: _Optional[str] = ..., contended: bool = ..., place: _Optional[int] = ...) -> None: ...

class InUse(_message.Message):
    __slots__ = ("version", "id", "place")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    version: int
    id: str
    place: int
    def __init__(self, version: _Optional[int] = ..., id: _Optional[str] = ..., place: _Optional[int] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("version", "kind", "lock_id", "workflow_id", "run_id", "id", "token", "deadline_ms", "member", "place", "contended", "reason", "mutex_id", "force", "carry", "previous", "at_ms", "resized", "wait_ms", "bucket")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Notice.Kind]
        GRANTED: _ClassVar[Notice.Kind]
        BUSY: _ClassVar[Notice.Kind]
        QUEUE_FULL: _ClassVar[Notice.Kind]
        PERMITS_DIFFER: _ClassVar[Notice.Kind]
        EXTENDED: _ClassVar[Notice.Kind]
        REVOKED: _ClassVar[Notice.Kind]
        UNQUIET: _ClassVar[Notice.Kind]
        GO_HOSTED: _ClassVar[Notice.Kind]
        WAITING: _ClassVar[Notice.Kind]
    KIND_UNSPECIFIED: Notice.Kind
    GRANTED: Notice.Kind
    BUSY: Notice.Kind
    QUEUE_FULL: Notice.Kind
    PERMITS_DIFFER: Notice.Kind
    EXTENDED: Notice.Kind
    REVOKED: Notice.Kind
    UNQUIET: Notice.Kind
    GO_HOSTED: Notice.Kind
    WAITING: Notice.Kind
    class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNKNOWN: _ClassVar[Notice.Outcome]
        RELEASED: _ClassVar[Notice.Outcome]
        LOST: _ClassVar[Notice.Outcome]
    UNKNOWN: Notice.Outcome
    RELEASED: Notice.Outcome
    LOST: Notice.Outcome
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    LOCK_ID_FIELD_NUMBER: _ClassVar[int]
    WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_MS_FIELD_NUMBER: _ClassVar[int]
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    CONTENDED_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MUTEX_ID_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    CARRY_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    AT_MS_FIELD_NUMBER: _ClassVar[int]
    RESIZED_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    version: int
    kind: Notice.Kind
    lock_id: str
    workflow_id: str
    run_id: str
    id: str
    token: int
    deadline_ms: int
    member: str
    place: int
    contended: bool
    reason: str
    mutex_id: str
    force: bool
    carry: bool
    previous: Notice.Outcome
    at_ms: int
    resized: bool
    wait_ms: int
    bucket: Bucket
    def __init__(self, version: _Optional[int] = ..., kind: _Optional[_Union[Notice.Kind, str]] = ..., lock_id: _Optional[str] = ..., workflow_id: _Optional[str] = ..., run_id: _Optional[str] = ..., id: _Optional[str] = ..., token: _Optional[int] = ..., deadline_ms: _Optional[int] = ..., member: _Optional[str] = ..., place: _Optional[int] = ..., contended: bool = ..., reason: _Optional[str] = ..., mutex_id: _Optional[str] = ..., force: bool = ..., carry: bool = ..., previous: _Optional[_Union[Notice.Outcome, str]] = ..., at_ms: _Optional[int] = ..., resized: bool = ..., wait_ms: _Optional[int] = ..., bucket: _Optional[_Union[Bucket, _Mapping]] = ...) -> None: ...

class RunningWork(_message.Message):
    __slots__ = ("reporter", "what", "until_ms", "lasts_ms")
    REPORTER_FIELD_NUMBER: _ClassVar[int]
    WHAT_FIELD_NUMBER: _ClassVar[int]
    UNTIL_MS_FIELD_NUMBER: _ClassVar[int]
    LASTS_MS_FIELD_NUMBER: _ClassVar[int]
    reporter: str
    what: str
    until_ms: int
    lasts_ms: int
    def __init__(self, reporter: _Optional[str] = ..., what: _Optional[str] = ..., until_ms: _Optional[int] = ..., lasts_ms: _Optional[int] = ...) -> None: ...

class Ticket(_message.Message):
    __slots__ = ("workflow_id", "request", "place", "asked_ms", "token", "granted_ms", "deadline_ms", "member", "free_at_ms", "grants_sent", "running", "released", "forced", "custody", "outcome", "loans_yielded", "back_ms")
    WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    ASKED_MS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    GRANTED_MS_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_MS_FIELD_NUMBER: _ClassVar[int]
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    FREE_AT_MS_FIELD_NUMBER: _ClassVar[int]
    GRANTS_SENT_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    FORCED_FIELD_NUMBER: _ClassVar[int]
    CUSTODY_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    LOANS_YIELDED_FIELD_NUMBER: _ClassVar[int]
    BACK_MS_FIELD_NUMBER: _ClassVar[int]
    workflow_id: str
    request: Request
    place: int
    asked_ms: int
    token: int
    granted_ms: int
    deadline_ms: int
    member: str
    free_at_ms: int
    grants_sent: int
    running: _containers.RepeatedCompositeFieldContainer[RunningWork]
    released: bool
    forced: bool
    custody: Custody
    outcome: Notice.Outcome
    loans_yielded: int
    back_ms: int
    def __init__(self, workflow_id: _Optional[str] = ..., request: _Optional[_Union[Request, _Mapping]] = ..., place: _Optional[int] = ..., asked_ms: _Optional[int] = ..., token: _Optional[int] = ..., granted_ms: _Optional[int] = ..., deadline_ms: _Optional[int] = ..., member: _Optional[str] = ..., free_at_ms: _Optional[int] = ..., grants_sent: _Optional[int] = ..., running: _Optional[_Iterable[_Union[RunningWork, _Mapping]]] = ..., released: bool = ..., forced: bool = ..., custody: _Optional[_Union[Custody, _Mapping]] = ..., outcome: _Optional[_Union[Notice.Outcome, str]] = ..., loans_yielded: _Optional[int] = ..., back_ms: _Optional[int] = ...) -> None: ...

class Loan(_message.Message):
    __slots__ = ("member", "mutex_id", "id", "queued", "ends_ms", "recalled", "contended", "sent", "outcome", "priority", "kept_until_ms")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    MUTEX_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    ENDS_MS_FIELD_NUMBER: _ClassVar[int]
    RECALLED_FIELD_NUMBER: _ClassVar[int]
    CONTENDED_FIELD_NUMBER: _ClassVar[int]
    SENT_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    KEPT_UNTIL_MS_FIELD_NUMBER: _ClassVar[int]
    member: str
    mutex_id: str
    id: str
    queued: bool
    ends_ms: int
    recalled: bool
    contended: bool
    sent: bool
    outcome: Notice.Outcome
    priority: int
    kept_until_ms: int
    def __init__(self, member: _Optional[str] = ..., mutex_id: _Optional[str] = ..., id: _Optional[str] = ..., queued: bool = ..., ends_ms: _Optional[int] = ..., recalled: bool = ..., contended: bool = ..., sent: bool = ..., outcome: _Optional[_Union[Notice.Outcome, str]] = ..., priority: _Optional[int] = ..., kept_until_ms: _Optional[int] = ...) -> None: ...

class FreePermits(_message.Message):
    __slots__ = ("lost", "released")
    LOST_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    lost: int
    released: int
    def __init__(self, lost: _Optional[int] = ..., released: _Optional[int] = ...) -> None: ...

class State(_message.Message):
    __slots__ = ("version", "pool", "next_token", "next_place", "holders", "waiters", "members", "unsent", "loans", "returned", "payload_bytes", "free", "permits", "aged_ms", "bucket")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    NEXT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    NEXT_PLACE_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    WAITERS_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    UNSENT_FIELD_NUMBER: _ClassVar[int]
    LOANS_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    FREE_FIELD_NUMBER: _ClassVar[int]
    PERMITS_FIELD_NUMBER: _ClassVar[int]
    AGED_MS_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    version: int
    pool: bool
    next_token: int
    next_place: int
    holders: _containers.RepeatedCompositeFieldContainer[Ticket]
    waiters: _containers.RepeatedCompositeFieldContainer[Ticket]
    members: _containers.RepeatedCompositeFieldContainer[Member]
    unsent: _containers.RepeatedCompositeFieldContainer[Notice]
    loans: _containers.RepeatedCompositeFieldContainer[Loan]
    returned: _containers.RepeatedCompositeFieldContainer[Loan]
    payload_bytes: int
    free: FreePermits
    permits: int
    aged_ms: int
    bucket: Bucket
    def __init__(self, version: _Optional[int] = ..., pool: bool = ..., next_token: _Optional[int] = ..., next_place: _Optional[int] = ..., holders: _Optional[_Iterable[_Union[Ticket, _Mapping]]] = ..., waiters: _Optional[_Iterable[_Union[Ticket, _Mapping]]] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., unsent: _Optional[_Iterable[_Union[Notice, _Mapping]]] = ..., loans: _Optional[_Iterable[_Union[Loan, _Mapping]]] = ..., returned: _Optional[_Iterable[_Union[Loan, _Mapping]]] = ..., payload_bytes: _Optional[int] = ..., free: _Optional[_Union[FreePermits, _Mapping]] = ..., permits: _Optional[int] = ..., aged_ms: _Optional[int] = ..., bucket: _Optional[_Union[Bucket, _Mapping]] = ...) -> None: ...

class HostLimits(_message.Message):
    __slots__ = ("history_events", "history_bytes", "signals", "payload_bytes")
    HISTORY_EVENTS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    history_events: int
    history_bytes: int
    signals: int
    payload_bytes: int
    def __init__(self, history_events: _Optional[int] = ..., history_bytes: _Optional[int] = ..., signals: _Optional[int] = ..., payload_bytes: _Optional[int] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("version", "pool", "looked", "previous_run_id", "state", "limits", "was_reset", "copied_signals", "is_first", "looked_after_ms")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    LOOKED_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    WAS_RESET_FIELD_NUMBER: _ClassVar[int]
    COPIED_SIGNALS_FIELD_NUMBER: _ClassVar[int]
    IS_FIRST_FIELD_NUMBER: _ClassVar[int]
    LOOKED_AFTER_MS_FIELD_NUMBER: _ClassVar[int]
    version: int
    pool: bool
    looked: bool
    previous_run_id: str
    state: State
    limits: HostLimits
    was_reset: bool
    copied_signals: int
    is_first: bool
    looked_after_ms: int
    def __init__(self, version: _Optional[int] = ..., pool: bool = ..., looked: bool = ..., previous_run_id: _Optional[str] = ..., state: _Optional[_Union[State, _Mapping]] = ..., limits: _Optional[_Union[HostLimits, _Mapping]] = ..., was_reset: bool = ..., copied_signals: _Optional[int] = ..., is_first: bool = ..., looked_after_ms: _Optional[int] = ...) -> None: ...

class Validity(_message.Message):
    __slots__ = ("version", "through", "deadlines_ms")
    class DeadlinesMsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    THROUGH_FIELD_NUMBER: _ClassVar[int]
    DEADLINES_MS_FIELD_NUMBER: _ClassVar[int]
    version: int
    through: int
    deadlines_ms: _containers.ScalarMap[int, int]
    def __init__(self, version: _Optional[int] = ..., through: _Optional[int] = ..., deadlines_ms: _Optional[_Mapping[int, int]] = ...) -> None: ...

class Deliveries(_message.Message):
    __slots__ = ("deliveries", "now_ms", "limits")
    class Delivery(_message.Message):
        __slots__ = ("lock_id", "namespace", "resource", "pool", "request", "release", "extend", "member", "recall", "report", "custody", "again", "refusal")
        LOCK_ID_FIELD_NUMBER: _ClassVar[int]
        NAMESPACE_FIELD_NUMBER: _ClassVar[int]
        RESOURCE_FIELD_NUMBER: _ClassVar[int]
        POOL_FIELD_NUMBER: _ClassVar[int]
        REQUEST_FIELD_NUMBER: _ClassVar[int]
        RELEASE_FIELD_NUMBER: _ClassVar[int]
        EXTEND_FIELD_NUMBER: _ClassVar[int]
        MEMBER_FIELD_NUMBER: _ClassVar[int]
        RECALL_FIELD_NUMBER: _ClassVar[int]
        REPORT_FIELD_NUMBER: _ClassVar[int]
        CUSTODY_FIELD_NUMBER: _ClassVar[int]
        AGAIN_FIELD_NUMBER: _ClassVar[int]
        REFUSAL_FIELD_NUMBER: _ClassVar[int]
        lock_id: str
        namespace: str
        resource: str
        pool: bool
        request: Request
        release: Release
        extend: Extend
        member: Member
        recall: Recall
        report: Report
        custody: Custody
        again: bool
        refusal: str
        def __init__(self, lock_id: _Optional[str] = ..., namespace: _Optional[str] = ..., resource: _Optional[str] = ..., pool: bool = ..., request: _Optional[_Union[Request, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., extend: _Optional[_Union[Extend, _Mapping]] = ..., member: _Optional[_Union[Member, _Mapping]] = ..., recall: _Optional[_Union[Recall, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., custody: _Optional[_Union[Custody, _Mapping]] = ..., again: bool = ..., refusal: _Optional[str] = ...) -> None: ...
    DELIVERIES_FIELD_NUMBER: _ClassVar[int]
    NOW_MS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    deliveries: _containers.RepeatedCompositeFieldContainer[Deliveries.Delivery]
    now_ms: int
    limits: HostLimits
    def __init__(self, deliveries: _Optional[_Iterable[_Union[Deliveries.Delivery, _Mapping]]] = ..., now_ms: _Optional[int] = ..., limits: _Optional[_Union[HostLimits, _Mapping]] = ...) -> None: ...

class Holders(_message.Message):
    __slots__ = ("holders",)
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    holders: _containers.RepeatedCompositeFieldContainer[Ticket]
    def __init__(self, holders: _Optional[_Iterable[_Union[Ticket, _Mapping]]] = ...) -> None: ...
