from temporal_threads.proto import leases_pb2 as _leases_pb2
from temporal_threads.proto import locks_pb2 as _locks_pb2
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProxyStart(_message.Message):
    __slots__ = ("version", "kind", "namespace", "resource", "terms", "wait_timeout_ms", "heartbeat_timeout_ms")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    WAIT_TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    version: int
    kind: str
    namespace: bytes
    resource: bytes
    terms: _locks_pb2.Request
    wait_timeout_ms: int
    heartbeat_timeout_ms: int
    def __init__(self, version: _Optional[int] = ..., kind: _Optional[str] = ..., namespace: _Optional[bytes] = ..., resource: _Optional[bytes] = ..., terms: _Optional[_Union[_locks_pb2.Request, _Mapping]] = ..., wait_timeout_ms: _Optional[int] = ..., heartbeat_timeout_ms: _Optional[int] = ...) -> None: ...

class ProxyStatus(_message.Message):
    __slots__ = ("phase", "member", "token", "deadline_ms", "now_ms", "reason", "lease", "previous")
    class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PHASE_UNSPECIFIED: _ClassVar[ProxyStatus.Phase]
        HELD: _ClassVar[ProxyStatus.Phase]
        BUSY: _ClassVar[ProxyStatus.Phase]
        LOST: _ClassVar[ProxyStatus.Phase]
        RELEASED: _ClassVar[ProxyStatus.Phase]
    PHASE_UNSPECIFIED: ProxyStatus.Phase
    HELD: ProxyStatus.Phase
    BUSY: ProxyStatus.Phase
    LOST: ProxyStatus.Phase
    RELEASED: ProxyStatus.Phase
    PHASE_FIELD_NUMBER: _ClassVar[int]
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_MS_FIELD_NUMBER: _ClassVar[int]
    NOW_MS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    phase: ProxyStatus.Phase
    member: str
    token: int
    deadline_ms: int
    now_ms: int
    reason: str
    lease: _leases_pb2.Leases.LeaseRef
    previous: _locks_pb2.Notice.Outcome
    def __init__(self, phase: _Optional[_Union[ProxyStatus.Phase, str]] = ..., member: _Optional[str] = ..., token: _Optional[int] = ..., deadline_ms: _Optional[int] = ..., now_ms: _Optional[int] = ..., reason: _Optional[str] = ..., lease: _Optional[_Union[_leases_pb2.Leases.LeaseRef, _Mapping]] = ..., previous: _Optional[_Union[_locks_pb2.Notice.Outcome, str]] = ...) -> None: ...
