from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Caller(_message.Message):
    __slots__ = ("path", "name")
    PATH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    path: str
    name: str
    def __init__(self, path: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class ThreadStart(_message.Message):
    __slots__ = ("path", "name", "root_workflow_id", "wants_estate", "failure_types")
    PATH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROOT_WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    WANTS_ESTATE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_TYPES_FIELD_NUMBER: _ClassVar[int]
    path: str
    name: str
    root_workflow_id: str
    wants_estate: bool
    failure_types: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, path: _Optional[str] = ..., name: _Optional[str] = ..., root_workflow_id: _Optional[str] = ..., wants_estate: bool = ..., failure_types: _Optional[_Iterable[str]] = ...) -> None: ...

class Estate(_message.Message):
    __slots__ = ("variables", "spawned", "too_large", "cancelled")
    class VariablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    SPAWNED_FIELD_NUMBER: _ClassVar[int]
    TOO_LARGE_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    variables: _containers.ScalarMap[str, bytes]
    spawned: int
    too_large: bool
    cancelled: bool
    def __init__(self, variables: _Optional[_Mapping[str, bytes]] = ..., spawned: _Optional[int] = ..., too_large: bool = ..., cancelled: bool = ...) -> None: ...

class VariableRequest(_message.Message):
    __slots__ = ("id", "operation", "variable", "version", "caller", "via")
    class Operation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OPERATION_UNSPECIFIED: _ClassVar[VariableRequest.Operation]
        GET: _ClassVar[VariableRequest.Operation]
        SET: _ClassVar[VariableRequest.Operation]
        ADD: _ClassVar[VariableRequest.Operation]
        SWAP: _ClassVar[VariableRequest.Operation]
        WATCH: _ClassVar[VariableRequest.Operation]
        PASS: _ClassVar[VariableRequest.Operation]
    OPERATION_UNSPECIFIED: VariableRequest.Operation
    GET: VariableRequest.Operation
    SET: VariableRequest.Operation
    ADD: VariableRequest.Operation
    SWAP: VariableRequest.Operation
    WATCH: VariableRequest.Operation
    PASS: VariableRequest.Operation
    ID_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    VARIABLE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    VIA_FIELD_NUMBER: _ClassVar[int]
    id: str
    operation: VariableRequest.Operation
    variable: str
    version: str
    caller: str
    via: str
    def __init__(self, id: _Optional[str] = ..., operation: _Optional[_Union[VariableRequest.Operation, str]] = ..., variable: _Optional[str] = ..., version: _Optional[str] = ..., caller: _Optional[str] = ..., via: _Optional[str] = ...) -> None: ...

class VariableReply(_message.Message):
    __slots__ = ("id", "outcome", "version", "limit", "message")
    class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OUTCOME_UNSPECIFIED: _ClassVar[VariableReply.Outcome]
        DONE: _ClassVar[VariableReply.Outcome]
        CONFLICT: _ClassVar[VariableReply.Outcome]
        UNDECLARED: _ClassVar[VariableReply.Outcome]
        OVER_LIMIT: _ClassVar[VariableReply.Outcome]
        RAISED: _ClassVar[VariableReply.Outcome]
    OUTCOME_UNSPECIFIED: VariableReply.Outcome
    DONE: VariableReply.Outcome
    CONFLICT: VariableReply.Outcome
    UNDECLARED: VariableReply.Outcome
    OVER_LIMIT: VariableReply.Outcome
    RAISED: VariableReply.Outcome
    ID_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    id: str
    outcome: VariableReply.Outcome
    version: str
    limit: str
    message: str
    def __init__(self, id: _Optional[str] = ..., outcome: _Optional[_Union[VariableReply.Outcome, str]] = ..., version: _Optional[str] = ..., limit: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Pause(_message.Message):
    __slots__ = ("sequence", "paused")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    paused: bool
    def __init__(self, sequence: _Optional[int] = ..., paused: bool = ...) -> None: ...

class UnreadSignals(_message.Message):
    __slots__ = ("channels",)
    class Channel(_message.Message):
        __slots__ = ("name", "payloads")
        NAME_FIELD_NUMBER: _ClassVar[int]
        PAYLOADS_FIELD_NUMBER: _ClassVar[int]
        name: str
        payloads: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, name: _Optional[str] = ..., payloads: _Optional[_Iterable[bytes]] = ...) -> None: ...
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    channels: _containers.RepeatedCompositeFieldContainer[UnreadSignals.Channel]
    def __init__(self, channels: _Optional[_Iterable[_Union[UnreadSignals.Channel, _Mapping]]] = ...) -> None: ...
