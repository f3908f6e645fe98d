from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PackedValues(_message.Message):
    __slots__ = ("prefix", "rests", "indexes")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    RESTS_FIELD_NUMBER: _ClassVar[int]
    INDEXES_FIELD_NUMBER: _ClassVar[int]
    prefix: bytes
    rests: _containers.RepeatedScalarFieldContainer[bytes]
    indexes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, prefix: _Optional[bytes] = ..., rests: _Optional[_Iterable[bytes]] = ..., indexes: _Optional[_Iterable[int]] = ...) -> None: ...

class RetrySpec(_message.Message):
    __slots__ = ("initial_seconds", "coefficient", "maximum_seconds", "attempts", "non_retryable_types")
    INITIAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COEFFICIENT_FIELD_NUMBER: _ClassVar[int]
    MAXIMUM_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    NON_RETRYABLE_TYPES_FIELD_NUMBER: _ClassVar[int]
    initial_seconds: float
    coefficient: float
    maximum_seconds: float
    attempts: int
    non_retryable_types: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, initial_seconds: _Optional[float] = ..., coefficient: _Optional[float] = ..., maximum_seconds: _Optional[float] = ..., attempts: _Optional[int] = ..., non_retryable_types: _Optional[_Iterable[str]] = ...) -> None: ...

class ActivitySpec(_message.Message):
    __slots__ = ("activity", "args", "task_queue", "start_to_close_seconds", "schedule_to_close_seconds", "schedule_to_start_seconds", "heartbeat_seconds", "retry", "cancellation_type", "summary", "priority_key", "fairness_key", "fairness_weight")
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    TASK_QUEUE_FIELD_NUMBER: _ClassVar[int]
    START_TO_CLOSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_TO_CLOSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_TO_START_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    CANCELLATION_TYPE_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_KEY_FIELD_NUMBER: _ClassVar[int]
    FAIRNESS_KEY_FIELD_NUMBER: _ClassVar[int]
    FAIRNESS_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    activity: str
    args: bytes
    task_queue: str
    start_to_close_seconds: float
    schedule_to_close_seconds: float
    schedule_to_start_seconds: float
    heartbeat_seconds: float
    retry: RetrySpec
    cancellation_type: int
    summary: str
    priority_key: int
    fairness_key: str
    fairness_weight: float
    def __init__(self, activity: _Optional[str] = ..., args: _Optional[bytes] = ..., task_queue: _Optional[str] = ..., start_to_close_seconds: _Optional[float] = ..., schedule_to_close_seconds: _Optional[float] = ..., schedule_to_start_seconds: _Optional[float] = ..., heartbeat_seconds: _Optional[float] = ..., retry: _Optional[_Union[RetrySpec, _Mapping]] = ..., cancellation_type: _Optional[int] = ..., summary: _Optional[str] = ..., priority_key: _Optional[int] = ..., fairness_key: _Optional[str] = ..., fairness_weight: _Optional[float] = ...) -> None: ...

class FanOutJob(_message.Message):
    __slots__ = ("work", "batched", "loader", "page_size", "concurrency", "batch_size", "keep_results", "tolerated_failures", "total", "caller_path", "caller_name", "started_at")
    WORK_FIELD_NUMBER: _ClassVar[int]
    BATCHED_FIELD_NUMBER: _ClassVar[int]
    LOADER_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    KEEP_RESULTS_FIELD_NUMBER: _ClassVar[int]
    TOLERATED_FAILURES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    CALLER_PATH_FIELD_NUMBER: _ClassVar[int]
    CALLER_NAME_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    work: ActivitySpec
    batched: bool
    loader: ActivitySpec
    page_size: int
    concurrency: int
    batch_size: int
    keep_results: bool
    tolerated_failures: int
    total: int
    caller_path: str
    caller_name: str
    started_at: float
    def __init__(self, work: _Optional[_Union[ActivitySpec, _Mapping]] = ..., batched: bool = ..., loader: _Optional[_Union[ActivitySpec, _Mapping]] = ..., page_size: _Optional[int] = ..., concurrency: _Optional[int] = ..., batch_size: _Optional[int] = ..., keep_results: bool = ..., tolerated_failures: _Optional[int] = ..., total: _Optional[int] = ..., caller_path: _Optional[str] = ..., caller_name: _Optional[str] = ..., started_at: _Optional[float] = ...) -> None: ...

class EarlierAttempts(_message.Message):
    __slots__ = ("count", "charged", "seconds", "checkpoint", "crowd")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    CHARGED_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    CROWD_FIELD_NUMBER: _ClassVar[int]
    count: int
    charged: int
    seconds: float
    checkpoint: bytes
    crowd: int
    def __init__(self, count: _Optional[int] = ..., charged: _Optional[int] = ..., seconds: _Optional[float] = ..., checkpoint: _Optional[bytes] = ..., crowd: _Optional[int] = ...) -> None: ...

class CarriedRange(_message.Message):
    __slots__ = ("first", "items", "most", "retry_at", "earlier")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    MOST_FIELD_NUMBER: _ClassVar[int]
    RETRY_AT_FIELD_NUMBER: _ClassVar[int]
    EARLIER_FIELD_NUMBER: _ClassVar[int]
    first: int
    items: bytes
    most: int
    retry_at: float
    earlier: EarlierAttempts
    def __init__(self, first: _Optional[int] = ..., items: _Optional[bytes] = ..., most: _Optional[int] = ..., retry_at: _Optional[float] = ..., earlier: _Optional[_Union[EarlierAttempts, _Mapping]] = ...) -> None: ...

class ItemSpeed(_message.Message):
    __slots__ = ("items", "seconds", "result_bytes")
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    RESULT_BYTES_FIELD_NUMBER: _ClassVar[int]
    items: float
    seconds: float
    result_bytes: float
    def __init__(self, items: _Optional[float] = ..., seconds: _Optional[float] = ..., result_bytes: _Optional[float] = ...) -> None: ...

class FanOutState(_message.Message):
    __slots__ = ("job", "pieces", "loaded", "exhausted", "cursor", "succeeded", "failed", "listed", "speed", "deliveries", "seen")
    JOB_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    EXHAUSTED_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    LISTED_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    DELIVERIES_FIELD_NUMBER: _ClassVar[int]
    SEEN_FIELD_NUMBER: _ClassVar[int]
    job: FanOutJob
    pieces: _containers.RepeatedCompositeFieldContainer[CarriedRange]
    loaded: int
    exhausted: bool
    cursor: bytes
    succeeded: int
    failed: int
    listed: _containers.RepeatedScalarFieldContainer[int]
    speed: ItemSpeed
    deliveries: int
    seen: SeenPages
    def __init__(self, job: _Optional[_Union[FanOutJob, _Mapping]] = ..., pieces: _Optional[_Iterable[_Union[CarriedRange, _Mapping]]] = ..., loaded: _Optional[int] = ..., exhausted: bool = ..., cursor: _Optional[bytes] = ..., succeeded: _Optional[int] = ..., failed: _Optional[int] = ..., listed: _Optional[_Iterable[int]] = ..., speed: _Optional[_Union[ItemSpeed, _Mapping]] = ..., deliveries: _Optional[int] = ..., seen: _Optional[_Union[SeenPages, _Mapping]] = ...) -> None: ...

class SeenPages(_message.Message):
    __slots__ = ("count", "recent", "sampled", "thinned")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    RECENT_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    THINNED_FIELD_NUMBER: _ClassVar[int]
    count: int
    recent: bytes
    sampled: bytes
    thinned: int
    def __init__(self, count: _Optional[int] = ..., recent: _Optional[bytes] = ..., sampled: _Optional[bytes] = ..., thinned: _Optional[int] = ...) -> None: ...

class ActivityRole(_message.Message):
    __slots__ = ("kind", "value_bytes", "allowance")
    class RoleKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[ActivityRole.RoleKind]
        BATCH: _ClassVar[ActivityRole.RoleKind]
        LOADER: _ClassVar[ActivityRole.RoleKind]
        ITEM: _ClassVar[ActivityRole.RoleKind]
    KIND_UNSPECIFIED: ActivityRole.RoleKind
    BATCH: ActivityRole.RoleKind
    LOADER: ActivityRole.RoleKind
    ITEM: ActivityRole.RoleKind
    KIND_FIELD_NUMBER: _ClassVar[int]
    VALUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCE_FIELD_NUMBER: _ClassVar[int]
    kind: ActivityRole.RoleKind
    value_bytes: int
    allowance: int
    def __init__(self, kind: _Optional[_Union[ActivityRole.RoleKind, str]] = ..., value_bytes: _Optional[int] = ..., allowance: _Optional[int] = ...) -> None: ...

class ResultReservation(_message.Message):
    __slots__ = ("activity_id", "size")
    ACTIVITY_ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    activity_id: str
    size: int
    def __init__(self, activity_id: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class BatchRequest(_message.Message):
    __slots__ = ("first", "items", "args", "alone", "item_seconds", "slice_seconds", "outcome_bytes", "value_bytes", "first_run_id", "item_options", "earlier", "report_death", "rate_limited")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    ITEM_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SLICE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_BYTES_FIELD_NUMBER: _ClassVar[int]
    VALUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    FIRST_RUN_ID_FIELD_NUMBER: _ClassVar[int]
    ITEM_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    EARLIER_FIELD_NUMBER: _ClassVar[int]
    REPORT_DEATH_FIELD_NUMBER: _ClassVar[int]
    RATE_LIMITED_FIELD_NUMBER: _ClassVar[int]
    first: int
    items: bytes
    args: bytes
    alone: bool
    item_seconds: float
    slice_seconds: float
    outcome_bytes: int
    value_bytes: int
    first_run_id: str
    item_options: ActivitySpec
    earlier: EarlierAttempts
    report_death: bool
    rate_limited: bool
    def __init__(self, first: _Optional[int] = ..., items: _Optional[bytes] = ..., args: _Optional[bytes] = ..., alone: bool = ..., item_seconds: _Optional[float] = ..., slice_seconds: _Optional[float] = ..., outcome_bytes: _Optional[int] = ..., value_bytes: _Optional[int] = ..., first_run_id: _Optional[str] = ..., item_options: _Optional[_Union[ActivitySpec, _Mapping]] = ..., earlier: _Optional[_Union[EarlierAttempts, _Mapping]] = ..., report_death: bool = ..., rate_limited: bool = ...) -> None: ...

class BatchResult(_message.Message):
    __slots__ = ("ran", "seconds", "results", "failures", "checkpoints", "failure_seconds", "interrupted", "rate_limited", "dead_attempt")
    RAN_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    INTERRUPTED_FIELD_NUMBER: _ClassVar[int]
    RATE_LIMITED_FIELD_NUMBER: _ClassVar[int]
    DEAD_ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ran: int
    seconds: float
    results: bytes
    failures: bytes
    checkpoints: bytes
    failure_seconds: _containers.RepeatedScalarFieldContainer[float]
    interrupted: bool
    rate_limited: bool
    dead_attempt: int
    def __init__(self, ran: _Optional[int] = ..., seconds: _Optional[float] = ..., results: _Optional[bytes] = ..., failures: _Optional[bytes] = ..., checkpoints: _Optional[bytes] = ..., failure_seconds: _Optional[_Iterable[float]] = ..., interrupted: bool = ..., rate_limited: bool = ..., dead_attempt: _Optional[int] = ...) -> None: ...

class ItemPage(_message.Message):
    __slots__ = ("packed", "items", "last", "cursor", "answers")
    PACKED_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    packed: bool
    items: bytes
    last: bool
    cursor: bytes
    answers: int
    def __init__(self, packed: bool = ..., items: _Optional[bytes] = ..., last: bool = ..., cursor: _Optional[bytes] = ..., answers: _Optional[int] = ...) -> None: ...

class ResultDelivery(_message.Message):
    __slots__ = ("workflow_id", "number", "results", "failures", "wants_from", "succeeded", "failed")
    WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    WANTS_FROM_FIELD_NUMBER: _ClassVar[int]
    SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    workflow_id: str
    number: int
    results: bytes
    failures: bytes
    wants_from: int
    succeeded: int
    failed: int
    def __init__(self, workflow_id: _Optional[str] = ..., number: _Optional[int] = ..., results: _Optional[bytes] = ..., failures: _Optional[bytes] = ..., wants_from: _Optional[int] = ..., succeeded: _Optional[int] = ..., failed: _Optional[int] = ...) -> None: ...

class ProgressReply(_message.Message):
    __slots__ = ("name", "succeeded", "failed", "total", "rate")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    name: str
    succeeded: int
    failed: int
    total: int
    rate: float
    def __init__(self, name: _Optional[str] = ..., succeeded: _Optional[int] = ..., failed: _Optional[int] = ..., total: _Optional[int] = ..., rate: _Optional[float] = ...) -> None: ...
