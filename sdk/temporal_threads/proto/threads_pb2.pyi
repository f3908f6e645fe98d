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
    __slots__ = ("path", "name", "root_workflow_id", "wants_estate", "failure_types", "wants_pauses", "drops_result_over")
    PATH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROOT_WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    WANTS_ESTATE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_TYPES_FIELD_NUMBER: _ClassVar[int]
    WANTS_PAUSES_FIELD_NUMBER: _ClassVar[int]
    DROPS_RESULT_OVER_FIELD_NUMBER: _ClassVar[int]
    path: str
    name: str
    root_workflow_id: str
    wants_estate: bool
    failure_types: _containers.RepeatedScalarFieldContainer[str]
    wants_pauses: bool
    drops_result_over: int
    def __init__(self, path: _Optional[str] = ..., name: _Optional[str] = ..., root_workflow_id: _Optional[str] = ..., wants_estate: bool = ..., failure_types: _Optional[_Iterable[str]] = ..., wants_pauses: bool = ..., drops_result_over: _Optional[int] = ...) -> None: ...

class FailedThreadState(_message.Message):
    __slots__ = ("variables", "spawned", "too_large", "cancelled", "secret")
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
    SECRET_FIELD_NUMBER: _ClassVar[int]
    variables: _containers.ScalarMap[str, bytes]
    spawned: int
    too_large: bool
    cancelled: bool
    secret: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, variables: _Optional[_Mapping[str, bytes]] = ..., spawned: _Optional[int] = ..., too_large: bool = ..., cancelled: bool = ..., secret: _Optional[_Iterable[str]] = ...) -> None: ...

class AncestorRequest(_message.Message):
    __slots__ = ("id", "operation", "variable", "version", "caller", "via", "via_workflow_id", "takes_new_items")
    class Operation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OPERATION_UNSPECIFIED: _ClassVar[AncestorRequest.Operation]
        GET: _ClassVar[AncestorRequest.Operation]
        SET: _ClassVar[AncestorRequest.Operation]
        ADD: _ClassVar[AncestorRequest.Operation]
        SWAP: _ClassVar[AncestorRequest.Operation]
        WATCH: _ClassVar[AncestorRequest.Operation]
        PASS: _ClassVar[AncestorRequest.Operation]
        APPEND: _ClassVar[AncestorRequest.Operation]
        CHANNELS: _ClassVar[AncestorRequest.Operation]
    OPERATION_UNSPECIFIED: AncestorRequest.Operation
    GET: AncestorRequest.Operation
    SET: AncestorRequest.Operation
    ADD: AncestorRequest.Operation
    SWAP: AncestorRequest.Operation
    WATCH: AncestorRequest.Operation
    PASS: AncestorRequest.Operation
    APPEND: AncestorRequest.Operation
    CHANNELS: AncestorRequest.Operation
    ID_FIELD_NUMBER: _ClassVar[int]
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    VARIABLE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    VIA_FIELD_NUMBER: _ClassVar[int]
    VIA_WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    TAKES_NEW_ITEMS_FIELD_NUMBER: _ClassVar[int]
    id: str
    operation: AncestorRequest.Operation
    variable: str
    version: str
    caller: str
    via: str
    via_workflow_id: str
    takes_new_items: bool
    def __init__(self, id: _Optional[str] = ..., operation: _Optional[_Union[AncestorRequest.Operation, str]] = ..., variable: _Optional[str] = ..., version: _Optional[str] = ..., caller: _Optional[str] = ..., via: _Optional[str] = ..., via_workflow_id: _Optional[str] = ..., takes_new_items: bool = ...) -> None: ...

class AncestorReply(_message.Message):
    __slots__ = ("id", "outcome", "version", "limit", "message", "only_new_items", "unchecked")
    class ReplyOutcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OUTCOME_UNSPECIFIED: _ClassVar[AncestorReply.ReplyOutcome]
        DONE: _ClassVar[AncestorReply.ReplyOutcome]
        CONFLICT: _ClassVar[AncestorReply.ReplyOutcome]
        UNDECLARED: _ClassVar[AncestorReply.ReplyOutcome]
        OVER_LIMIT: _ClassVar[AncestorReply.ReplyOutcome]
        RAISED: _ClassVar[AncestorReply.ReplyOutcome]
    OUTCOME_UNSPECIFIED: AncestorReply.ReplyOutcome
    DONE: AncestorReply.ReplyOutcome
    CONFLICT: AncestorReply.ReplyOutcome
    UNDECLARED: AncestorReply.ReplyOutcome
    OVER_LIMIT: AncestorReply.ReplyOutcome
    RAISED: AncestorReply.ReplyOutcome
    ID_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    ONLY_NEW_ITEMS_FIELD_NUMBER: _ClassVar[int]
    UNCHECKED_FIELD_NUMBER: _ClassVar[int]
    id: str
    outcome: AncestorReply.ReplyOutcome
    version: str
    limit: str
    message: str
    only_new_items: bool
    unchecked: bool
    def __init__(self, id: _Optional[str] = ..., outcome: _Optional[_Union[AncestorReply.ReplyOutcome, str]] = ..., version: _Optional[str] = ..., limit: _Optional[str] = ..., message: _Optional[str] = ..., only_new_items: bool = ..., unchecked: bool = ...) -> None: ...

class Pause(_message.Message):
    __slots__ = ("sequence", "paused", "path", "workflow_id", "attempt")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    paused: bool
    path: str
    workflow_id: str
    attempt: int
    def __init__(self, sequence: _Optional[int] = ..., paused: bool = ..., path: _Optional[str] = ..., workflow_id: _Optional[str] = ..., attempt: _Optional[int] = ...) -> None: ...

class UnreadSignals(_message.Message):
    __slots__ = ("channels",)
    class OpenChannel(_message.Message):
        __slots__ = ("name", "payloads")
        NAME_FIELD_NUMBER: _ClassVar[int]
        PAYLOADS_FIELD_NUMBER: _ClassVar[int]
        name: str
        payloads: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, name: _Optional[str] = ..., payloads: _Optional[_Iterable[bytes]] = ...) -> None: ...
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    channels: _containers.RepeatedCompositeFieldContainer[UnreadSignals.OpenChannel]
    def __init__(self, channels: _Optional[_Iterable[_Union[UnreadSignals.OpenChannel, _Mapping]]] = ...) -> None: ...

class CarriedBacklogs(_message.Message):
    __slots__ = ("channels", "handlers")
    class ChannelBacklog(_message.Message):
        __slots__ = ("name", "segments")
        NAME_FIELD_NUMBER: _ClassVar[int]
        SEGMENTS_FIELD_NUMBER: _ClassVar[int]
        name: str
        segments: _containers.RepeatedCompositeFieldContainer[BacklogSegment]
        def __init__(self, name: _Optional[str] = ..., segments: _Optional[_Iterable[_Union[BacklogSegment, _Mapping]]] = ...) -> None: ...
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    HANDLERS_FIELD_NUMBER: _ClassVar[int]
    channels: _containers.RepeatedCompositeFieldContainer[CarriedBacklogs.ChannelBacklog]
    handlers: _containers.RepeatedCompositeFieldContainer[BacklogSegment]
    def __init__(self, channels: _Optional[_Iterable[_Union[CarriedBacklogs.ChannelBacklog, _Mapping]]] = ..., handlers: _Optional[_Iterable[_Union[BacklogSegment, _Mapping]]] = ...) -> None: ...

class BacklogSegment(_message.Message):
    __slots__ = ("signals", "page_id", "requested")
    SIGNALS_FIELD_NUMBER: _ClassVar[int]
    PAGE_ID_FIELD_NUMBER: _ClassVar[int]
    REQUESTED_FIELD_NUMBER: _ClassVar[int]
    signals: _containers.RepeatedCompositeFieldContainer[CarriedSignal]
    page_id: str
    requested: bool
    def __init__(self, signals: _Optional[_Iterable[_Union[CarriedSignal, _Mapping]]] = ..., page_id: _Optional[str] = ..., requested: bool = ...) -> None: ...

class CarriedSignal(_message.Message):
    __slots__ = ("name", "payloads", "headers")
    class HeadersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    payloads: _containers.RepeatedScalarFieldContainer[bytes]
    headers: _containers.ScalarMap[str, bytes]
    def __init__(self, name: _Optional[str] = ..., payloads: _Optional[_Iterable[bytes]] = ..., headers: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class PageAddress(_message.Message):
    __slots__ = ("page_id", "owner_id")
    PAGE_ID_FIELD_NUMBER: _ClassVar[int]
    OWNER_ID_FIELD_NUMBER: _ClassVar[int]
    page_id: str
    owner_id: str
    def __init__(self, page_id: _Optional[str] = ..., owner_id: _Optional[str] = ...) -> None: ...
