from temporal_threads.proto import locks_pb2 as _locks_pb2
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

class ThreadSpec(_message.Message):
    __slots__ = ("name", "id", "task_queue", "execution_seconds", "run_seconds", "task_seconds", "id_reuse_policy", "retry", "memo", "search_attributes", "static_summary", "static_details")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TASK_QUEUE_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RUN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TASK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ID_REUSE_POLICY_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    MEMO_FIELD_NUMBER: _ClassVar[int]
    SEARCH_ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    STATIC_SUMMARY_FIELD_NUMBER: _ClassVar[int]
    STATIC_DETAILS_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    task_queue: str
    execution_seconds: float
    run_seconds: float
    task_seconds: float
    id_reuse_policy: int
    retry: RetrySpec
    memo: bytes
    search_attributes: bytes
    static_summary: str
    static_details: str
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., task_queue: _Optional[str] = ..., execution_seconds: _Optional[float] = ..., run_seconds: _Optional[float] = ..., task_seconds: _Optional[float] = ..., id_reuse_policy: _Optional[int] = ..., retry: _Optional[_Union[RetrySpec, _Mapping]] = ..., memo: _Optional[bytes] = ..., search_attributes: _Optional[bytes] = ..., static_summary: _Optional[str] = ..., static_details: _Optional[str] = ...) -> None: ...

class FanOutJob(_message.Message):
    __slots__ = ("work", "batched", "loader", "page_size", "concurrency", "batch_size", "keep_results", "tolerated_failures", "total", "caller_path", "caller_name", "started_at", "version", "per_batch", "combines", "streams", "on_failed", "rate", "threads")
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
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PER_BATCH_FIELD_NUMBER: _ClassVar[int]
    COMBINES_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    ON_FAILED_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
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
    version: int
    per_batch: bool
    combines: bool
    streams: bool
    on_failed: ActivitySpec
    rate: _locks_pb2.NamedRate
    threads: ThreadSpec
    def __init__(self, work: _Optional[_Union[ActivitySpec, _Mapping]] = ..., batched: bool = ..., loader: _Optional[_Union[ActivitySpec, _Mapping]] = ..., page_size: _Optional[int] = ..., concurrency: _Optional[int] = ..., batch_size: _Optional[int] = ..., keep_results: bool = ..., tolerated_failures: _Optional[int] = ..., total: _Optional[int] = ..., caller_path: _Optional[str] = ..., caller_name: _Optional[str] = ..., started_at: _Optional[float] = ..., version: _Optional[int] = ..., per_batch: bool = ..., combines: bool = ..., streams: bool = ..., on_failed: _Optional[_Union[ActivitySpec, _Mapping]] = ..., rate: _Optional[_Union[_locks_pb2.NamedRate, _Mapping]] = ..., threads: _Optional[_Union[ThreadSpec, _Mapping]] = ...) -> None: ...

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
    __slots__ = ("job", "pieces", "loaded", "exhausted", "cursor", "succeeded", "failed", "listed", "speed", "deliveries", "seen", "subtotals", "paused", "concurrency", "lineage", "token_window")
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
    SUBTOTALS_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_WINDOW_FIELD_NUMBER: _ClassVar[int]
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
    subtotals: bytes
    paused: bool
    concurrency: int
    lineage: Lineage
    token_window: float
    def __init__(self, job: _Optional[_Union[FanOutJob, _Mapping]] = ..., pieces: _Optional[_Iterable[_Union[CarriedRange, _Mapping]]] = ..., loaded: _Optional[int] = ..., exhausted: bool = ..., cursor: _Optional[bytes] = ..., succeeded: _Optional[int] = ..., failed: _Optional[int] = ..., listed: _Optional[_Iterable[int]] = ..., speed: _Optional[_Union[ItemSpeed, _Mapping]] = ..., deliveries: _Optional[int] = ..., seen: _Optional[_Union[SeenPages, _Mapping]] = ..., subtotals: _Optional[bytes] = ..., paused: bool = ..., concurrency: _Optional[int] = ..., lineage: _Optional[_Union[Lineage, _Mapping]] = ..., token_window: _Optional[float] = ...) -> None: ...

class Lineage(_message.Message):
    __slots__ = ("first_id", "first_run_id", "caller_id", "number", "predecessor_id", "parent_has_room", "former_leaders", "remainders_due", "running_elsewhere", "items_in_transit")
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_RUN_ID_FIELD_NUMBER: _ClassVar[int]
    CALLER_ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PREDECESSOR_ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_HAS_ROOM_FIELD_NUMBER: _ClassVar[int]
    FORMER_LEADERS_FIELD_NUMBER: _ClassVar[int]
    REMAINDERS_DUE_FIELD_NUMBER: _ClassVar[int]
    RUNNING_ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    ITEMS_IN_TRANSIT_FIELD_NUMBER: _ClassVar[int]
    first_id: str
    first_run_id: str
    caller_id: str
    number: int
    predecessor_id: str
    parent_has_room: bool
    former_leaders: int
    remainders_due: int
    running_elsewhere: int
    items_in_transit: int
    def __init__(self, first_id: _Optional[str] = ..., first_run_id: _Optional[str] = ..., caller_id: _Optional[str] = ..., number: _Optional[int] = ..., predecessor_id: _Optional[str] = ..., parent_has_room: bool = ..., former_leaders: _Optional[int] = ..., remainders_due: _Optional[int] = ..., running_elsewhere: _Optional[int] = ..., items_in_transit: _Optional[int] = ...) -> None: ...

class NewLeader(_message.Message):
    __slots__ = ("workflow_id", "number")
    WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    workflow_id: str
    number: int
    def __init__(self, workflow_id: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class Remainder(_message.Message):
    __slots__ = ("succeeded", "slots_freed", "results", "failures", "subtotals", "pieces", "last_of")
    SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FREED_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    SUBTOTALS_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    LAST_OF_FIELD_NUMBER: _ClassVar[int]
    succeeded: int
    slots_freed: int
    results: bytes
    failures: bytes
    subtotals: bytes
    pieces: _containers.RepeatedCompositeFieldContainer[CarriedRange]
    last_of: int
    def __init__(self, succeeded: _Optional[int] = ..., slots_freed: _Optional[int] = ..., results: _Optional[bytes] = ..., failures: _Optional[bytes] = ..., subtotals: _Optional[bytes] = ..., pieces: _Optional[_Iterable[_Union[CarriedRange, _Mapping]]] = ..., last_of: _Optional[int] = ...) -> None: ...

class FanOutCommand(_message.Message):
    __slots__ = ("paused", "concurrency")
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    paused: bool
    concurrency: int
    def __init__(self, paused: bool = ..., concurrency: _Optional[int] = ...) -> None: ...

class FailedItems(_message.Message):
    __slots__ = ("items", "failures", "args")
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    items: bytes
    failures: bytes
    args: bytes
    def __init__(self, items: _Optional[bytes] = ..., failures: _Optional[bytes] = ..., args: _Optional[bytes] = ...) -> None: ...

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
    __slots__ = ("kind", "value_bytes", "allowance", "pacing")
    class RoleKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[ActivityRole.RoleKind]
        BATCH: _ClassVar[ActivityRole.RoleKind]
        LOADER: _ClassVar[ActivityRole.RoleKind]
        ITEM: _ClassVar[ActivityRole.RoleKind]
        ON_FAILED: _ClassVar[ActivityRole.RoleKind]
    KIND_UNSPECIFIED: ActivityRole.RoleKind
    BATCH: ActivityRole.RoleKind
    LOADER: ActivityRole.RoleKind
    ITEM: ActivityRole.RoleKind
    ON_FAILED: ActivityRole.RoleKind
    KIND_FIELD_NUMBER: _ClassVar[int]
    VALUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCE_FIELD_NUMBER: _ClassVar[int]
    PACING_FIELD_NUMBER: _ClassVar[int]
    kind: ActivityRole.RoleKind
    value_bytes: int
    allowance: int
    pacing: Pacing
    def __init__(self, kind: _Optional[_Union[ActivityRole.RoleKind, str]] = ..., value_bytes: _Optional[int] = ..., allowance: _Optional[int] = ..., pacing: _Optional[_Union[Pacing, _Mapping]] = ...) -> None: ...

class Pacing(_message.Message):
    __slots__ = ("rate", "tokens", "timeout_seconds", "per_batch", "item", "earlier_attempts")
    RATE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PER_BATCH_FIELD_NUMBER: _ClassVar[int]
    ITEM_FIELD_NUMBER: _ClassVar[int]
    EARLIER_ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    rate: _locks_pb2.NamedRate
    tokens: int
    timeout_seconds: float
    per_batch: bool
    item: ActivitySpec
    earlier_attempts: int
    def __init__(self, rate: _Optional[_Union[_locks_pb2.NamedRate, _Mapping]] = ..., tokens: _Optional[int] = ..., timeout_seconds: _Optional[float] = ..., per_batch: bool = ..., item: _Optional[_Union[ActivitySpec, _Mapping]] = ..., earlier_attempts: _Optional[int] = ...) -> None: ...

class TokensGranted(_message.Message):
    __slots__ = ("activity_id", "seconds")
    ACTIVITY_ID_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    activity_id: str
    seconds: float
    def __init__(self, activity_id: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class ResultReservation(_message.Message):
    __slots__ = ("activity_id", "size")
    ACTIVITY_ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    activity_id: str
    size: int
    def __init__(self, activity_id: _Optional[str] = ..., size: _Optional[int] = ...) -> None: ...

class BatchRequest(_message.Message):
    __slots__ = ("first", "items", "args", "alone", "item_seconds", "slice_seconds", "outcome_bytes", "value_bytes", "first_run_id", "item_options", "earlier", "report_death", "rate_limited", "version", "newer_items", "combines", "subtotals", "failure_bytes", "paced", "has_tokens")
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
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NEWER_ITEMS_FIELD_NUMBER: _ClassVar[int]
    COMBINES_FIELD_NUMBER: _ClassVar[int]
    SUBTOTALS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PACED_FIELD_NUMBER: _ClassVar[int]
    HAS_TOKENS_FIELD_NUMBER: _ClassVar[int]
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
    version: int
    newer_items: bytes
    combines: bool
    subtotals: bytes
    failure_bytes: int
    paced: bool
    has_tokens: bool
    def __init__(self, first: _Optional[int] = ..., items: _Optional[bytes] = ..., args: _Optional[bytes] = ..., alone: bool = ..., item_seconds: _Optional[float] = ..., slice_seconds: _Optional[float] = ..., outcome_bytes: _Optional[int] = ..., value_bytes: _Optional[int] = ..., first_run_id: _Optional[str] = ..., item_options: _Optional[_Union[ActivitySpec, _Mapping]] = ..., earlier: _Optional[_Union[EarlierAttempts, _Mapping]] = ..., report_death: bool = ..., rate_limited: bool = ..., version: _Optional[int] = ..., newer_items: _Optional[bytes] = ..., combines: bool = ..., subtotals: _Optional[bytes] = ..., failure_bytes: _Optional[int] = ..., paced: bool = ..., has_tokens: bool = ...) -> None: ...

class BatchResult(_message.Message):
    __slots__ = ("ran", "seconds", "results", "failures", "checkpoints", "failure_seconds", "interrupted", "rate_limited", "dead_attempt", "version", "retries", "split_to", "waited_seconds", "handed_back_attempt")
    RAN_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    INTERRUPTED_FIELD_NUMBER: _ClassVar[int]
    RATE_LIMITED_FIELD_NUMBER: _ClassVar[int]
    DEAD_ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RETRIES_FIELD_NUMBER: _ClassVar[int]
    SPLIT_TO_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HANDED_BACK_ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ran: int
    seconds: float
    results: bytes
    failures: bytes
    checkpoints: bytes
    failure_seconds: _containers.RepeatedScalarFieldContainer[float]
    interrupted: bool
    rate_limited: bool
    dead_attempt: int
    version: int
    retries: _containers.RepeatedCompositeFieldContainer[RetriedItems]
    split_to: int
    waited_seconds: float
    handed_back_attempt: int
    def __init__(self, ran: _Optional[int] = ..., seconds: _Optional[float] = ..., results: _Optional[bytes] = ..., failures: _Optional[bytes] = ..., checkpoints: _Optional[bytes] = ..., failure_seconds: _Optional[_Iterable[float]] = ..., interrupted: bool = ..., rate_limited: bool = ..., dead_attempt: _Optional[int] = ..., version: _Optional[int] = ..., retries: _Optional[_Iterable[_Union[RetriedItems, _Mapping]]] = ..., split_to: _Optional[int] = ..., waited_seconds: _Optional[float] = ..., handed_back_attempt: _Optional[int] = ...) -> None: ...

class ItemsGivenBack(_message.Message):
    __slots__ = ("activity_id", "kept")
    ACTIVITY_ID_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    activity_id: str
    kept: int
    def __init__(self, activity_id: _Optional[str] = ..., kept: _Optional[int] = ...) -> None: ...

class RetriedItems(_message.Message):
    __slots__ = ("indexes", "delay_seconds", "ran_seconds")
    INDEXES_FIELD_NUMBER: _ClassVar[int]
    DELAY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RAN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    indexes: _containers.RepeatedScalarFieldContainer[int]
    delay_seconds: float
    ran_seconds: float
    def __init__(self, indexes: _Optional[_Iterable[int]] = ..., delay_seconds: _Optional[float] = ..., ran_seconds: _Optional[float] = ...) -> None: ...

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
    __slots__ = ("workflow_id", "number", "results", "failures", "wants_from", "succeeded", "failed", "reply_to", "total")
    WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    WANTS_FROM_FIELD_NUMBER: _ClassVar[int]
    SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    REPLY_TO_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    workflow_id: str
    number: int
    results: bytes
    failures: bytes
    wants_from: int
    succeeded: int
    failed: int
    reply_to: str
    total: bytes
    def __init__(self, workflow_id: _Optional[str] = ..., number: _Optional[int] = ..., results: _Optional[bytes] = ..., failures: _Optional[bytes] = ..., wants_from: _Optional[int] = ..., succeeded: _Optional[int] = ..., failed: _Optional[int] = ..., reply_to: _Optional[str] = ..., total: _Optional[bytes] = ...) -> None: ...

class ProgressReply(_message.Message):
    __slots__ = ("name", "succeeded", "failed", "total", "rate", "version", "paused", "thread_is_paused", "concurrency", "running", "retrying", "has_threads", "first_id", "handed_over", "leader_id", "max_concurrency")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    THREAD_IS_PAUSED_FIELD_NUMBER: _ClassVar[int]
    CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    RETRYING_FIELD_NUMBER: _ClassVar[int]
    HAS_THREADS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ID_FIELD_NUMBER: _ClassVar[int]
    HANDED_OVER_FIELD_NUMBER: _ClassVar[int]
    LEADER_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    name: str
    succeeded: int
    failed: int
    total: int
    rate: float
    version: int
    paused: bool
    thread_is_paused: bool
    concurrency: int
    running: int
    retrying: int
    has_threads: bool
    first_id: str
    handed_over: bool
    leader_id: str
    max_concurrency: int
    def __init__(self, name: _Optional[str] = ..., succeeded: _Optional[int] = ..., failed: _Optional[int] = ..., total: _Optional[int] = ..., rate: _Optional[float] = ..., version: _Optional[int] = ..., paused: bool = ..., thread_is_paused: bool = ..., concurrency: _Optional[int] = ..., running: _Optional[int] = ..., retrying: _Optional[int] = ..., has_threads: bool = ..., first_id: _Optional[str] = ..., handed_over: bool = ..., leader_id: _Optional[str] = ..., max_concurrency: _Optional[int] = ...) -> None: ...
