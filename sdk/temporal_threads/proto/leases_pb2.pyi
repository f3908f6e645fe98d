from temporal_threads.proto import locks_pb2 as _locks_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Leases(_message.Message):
    __slots__ = ("leases",)
    class LeaseRef(_message.Message):
        __slots__ = ("lock_id", "resource", "token", "deadline_ms", "grace_ms", "workflow_id", "run_id", "id", "mutex_id", "request_run_id", "count", "shared", "resized")
        LOCK_ID_FIELD_NUMBER: _ClassVar[int]
        RESOURCE_FIELD_NUMBER: _ClassVar[int]
        TOKEN_FIELD_NUMBER: _ClassVar[int]
        DEADLINE_MS_FIELD_NUMBER: _ClassVar[int]
        GRACE_MS_FIELD_NUMBER: _ClassVar[int]
        WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
        RUN_ID_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        MUTEX_ID_FIELD_NUMBER: _ClassVar[int]
        REQUEST_RUN_ID_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        SHARED_FIELD_NUMBER: _ClassVar[int]
        RESIZED_FIELD_NUMBER: _ClassVar[int]
        lock_id: str
        resource: str
        token: int
        deadline_ms: int
        grace_ms: int
        workflow_id: str
        run_id: str
        id: str
        mutex_id: str
        request_run_id: str
        count: int
        shared: bool
        resized: bool
        def __init__(self, lock_id: _Optional[str] = ..., resource: _Optional[str] = ..., token: _Optional[int] = ..., deadline_ms: _Optional[int] = ..., grace_ms: _Optional[int] = ..., workflow_id: _Optional[str] = ..., run_id: _Optional[str] = ..., id: _Optional[str] = ..., mutex_id: _Optional[str] = ..., request_run_id: _Optional[str] = ..., count: _Optional[int] = ..., shared: bool = ..., resized: bool = ...) -> None: ...
    LEASES_FIELD_NUMBER: _ClassVar[int]
    leases: _containers.RepeatedCompositeFieldContainer[Leases.LeaseRef]
    def __init__(self, leases: _Optional[_Iterable[_Union[Leases.LeaseRef, _Mapping]]] = ...) -> None: ...

class CarriedLeases(_message.Message):
    __slots__ = ("leases",)
    class Lease(_message.Message):
        __slots__ = ("kind", "namespace", "resource", "request", "grant", "custody_number", "work_may_be_running", "loss_reason")
        KIND_FIELD_NUMBER: _ClassVar[int]
        NAMESPACE_FIELD_NUMBER: _ClassVar[int]
        RESOURCE_FIELD_NUMBER: _ClassVar[int]
        REQUEST_FIELD_NUMBER: _ClassVar[int]
        GRANT_FIELD_NUMBER: _ClassVar[int]
        CUSTODY_NUMBER_FIELD_NUMBER: _ClassVar[int]
        WORK_MAY_BE_RUNNING_FIELD_NUMBER: _ClassVar[int]
        LOSS_REASON_FIELD_NUMBER: _ClassVar[int]
        kind: str
        namespace: bytes
        resource: bytes
        request: _locks_pb2.Request
        grant: _locks_pb2.Notice
        custody_number: int
        work_may_be_running: bool
        loss_reason: str
        def __init__(self, kind: _Optional[str] = ..., namespace: _Optional[bytes] = ..., resource: _Optional[bytes] = ..., request: _Optional[_Union[_locks_pb2.Request, _Mapping]] = ..., grant: _Optional[_Union[_locks_pb2.Notice, _Mapping]] = ..., custody_number: _Optional[int] = ..., work_may_be_running: bool = ..., loss_reason: _Optional[str] = ...) -> None: ...
    LEASES_FIELD_NUMBER: _ClassVar[int]
    leases: _containers.RepeatedCompositeFieldContainer[CarriedLeases.Lease]
    def __init__(self, leases: _Optional[_Iterable[_Union[CarriedLeases.Lease, _Mapping]]] = ...) -> None: ...
