from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Waits(_message.Message):
    __slots__ = ("waits", "parent_workflow_id", "parent_run_id", "activity_id", "attempt")
    class Lease(_message.Message):
        __slots__ = ("lock_id", "token")
        LOCK_ID_FIELD_NUMBER: _ClassVar[int]
        TOKEN_FIELD_NUMBER: _ClassVar[int]
        lock_id: str
        token: int
        def __init__(self, lock_id: _Optional[str] = ..., token: _Optional[int] = ...) -> None: ...
    class Wait(_message.Message):
        __slots__ = ("lock_id", "request_id", "child_workflow_id", "activity_id", "leases", "blocks_end", "may_be_cancelled", "thread")
        LOCK_ID_FIELD_NUMBER: _ClassVar[int]
        REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
        CHILD_WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
        ACTIVITY_ID_FIELD_NUMBER: _ClassVar[int]
        LEASES_FIELD_NUMBER: _ClassVar[int]
        BLOCKS_END_FIELD_NUMBER: _ClassVar[int]
        MAY_BE_CANCELLED_FIELD_NUMBER: _ClassVar[int]
        THREAD_FIELD_NUMBER: _ClassVar[int]
        lock_id: str
        request_id: str
        child_workflow_id: str
        activity_id: str
        leases: _containers.RepeatedCompositeFieldContainer[Waits.Lease]
        blocks_end: bool
        may_be_cancelled: bool
        thread: str
        def __init__(self, lock_id: _Optional[str] = ..., request_id: _Optional[str] = ..., child_workflow_id: _Optional[str] = ..., activity_id: _Optional[str] = ..., leases: _Optional[_Iterable[_Union[Waits.Lease, _Mapping]]] = ..., blocks_end: bool = ..., may_be_cancelled: bool = ..., thread: _Optional[str] = ...) -> None: ...
    WAITS_FIELD_NUMBER: _ClassVar[int]
    PARENT_WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_RUN_ID_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    waits: _containers.RepeatedCompositeFieldContainer[Waits.Wait]
    parent_workflow_id: str
    parent_run_id: str
    activity_id: str
    attempt: int
    def __init__(self, waits: _Optional[_Iterable[_Union[Waits.Wait, _Mapping]]] = ..., parent_workflow_id: _Optional[str] = ..., parent_run_id: _Optional[str] = ..., activity_id: _Optional[str] = ..., attempt: _Optional[int] = ...) -> None: ...

class Deadlock(_message.Message):
    __slots__ = ("lock_id", "request_id", "cycle", "non_retryable")
    LOCK_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CYCLE_FIELD_NUMBER: _ClassVar[int]
    NON_RETRYABLE_FIELD_NUMBER: _ClassVar[int]
    lock_id: str
    request_id: str
    cycle: _containers.RepeatedScalarFieldContainer[str]
    non_retryable: bool
    def __init__(self, lock_id: _Optional[str] = ..., request_id: _Optional[str] = ..., cycle: _Optional[_Iterable[str]] = ..., non_retryable: bool = ...) -> None: ...
