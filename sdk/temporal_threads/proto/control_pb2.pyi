from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ThreadCommand(_message.Message):
    __slots__ = ("id", "action", "path", "revision", "from_start")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACTION_UNSPECIFIED: _ClassVar[ThreadCommand.Action]
        PAUSE: _ClassVar[ThreadCommand.Action]
        RESUME: _ClassVar[ThreadCommand.Action]
        CANCEL: _ClassVar[ThreadCommand.Action]
        RETRY: _ClassVar[ThreadCommand.Action]
        SKIP: _ClassVar[ThreadCommand.Action]
        FAIL: _ClassVar[ThreadCommand.Action]
    ACTION_UNSPECIFIED: ThreadCommand.Action
    PAUSE: ThreadCommand.Action
    RESUME: ThreadCommand.Action
    CANCEL: ThreadCommand.Action
    RETRY: ThreadCommand.Action
    SKIP: ThreadCommand.Action
    FAIL: ThreadCommand.Action
    ID_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    FROM_START_FIELD_NUMBER: _ClassVar[int]
    id: str
    action: ThreadCommand.Action
    path: str
    revision: str
    from_start: bool
    def __init__(self, id: _Optional[str] = ..., action: _Optional[_Union[ThreadCommand.Action, str]] = ..., path: _Optional[str] = ..., revision: _Optional[str] = ..., from_start: bool = ...) -> None: ...

class ControlQuery(_message.Message):
    __slots__ = ("check", "outcome_of", "rescues_after")
    CHECK_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_OF_FIELD_NUMBER: _ClassVar[int]
    RESCUES_AFTER_FIELD_NUMBER: _ClassVar[int]
    check: ThreadCommand
    outcome_of: str
    rescues_after: str
    def __init__(self, check: _Optional[_Union[ThreadCommand, _Mapping]] = ..., outcome_of: _Optional[str] = ..., rescues_after: _Optional[str] = ...) -> None: ...

class CommandAnswer(_message.Message):
    __slots__ = ("reason", "message", "child_workflow_id", "parent_workflow_id", "name", "status", "revision", "in_transit", "arguments_from")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CHILD_WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    PARENT_WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    IN_TRANSIT_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FROM_FIELD_NUMBER: _ClassVar[int]
    reason: str
    message: str
    child_workflow_id: str
    parent_workflow_id: str
    name: str
    status: str
    revision: str
    in_transit: bool
    arguments_from: str
    def __init__(self, reason: _Optional[str] = ..., message: _Optional[str] = ..., child_workflow_id: _Optional[str] = ..., parent_workflow_id: _Optional[str] = ..., name: _Optional[str] = ..., status: _Optional[str] = ..., revision: _Optional[str] = ..., in_transit: bool = ..., arguments_from: _Optional[str] = ...) -> None: ...

class OperatorWaitReport(_message.Message):
    __slots__ = ("path", "workflow_id", "waiting")
    PATH_FIELD_NUMBER: _ClassVar[int]
    WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    path: str
    workflow_id: str
    waiting: bool
    def __init__(self, path: _Optional[str] = ..., workflow_id: _Optional[str] = ..., waiting: bool = ...) -> None: ...

class RescuePage(_message.Message):
    __slots__ = ("threads", "child_workflow_ids", "next_after")
    class Failed(_message.Message):
        __slots__ = ("path", "name", "error_type", "message")
        PATH_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        ERROR_TYPE_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        path: str
        name: str
        error_type: str
        message: str
        def __init__(self, path: _Optional[str] = ..., name: _Optional[str] = ..., error_type: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...
    THREADS_FIELD_NUMBER: _ClassVar[int]
    CHILD_WORKFLOW_IDS_FIELD_NUMBER: _ClassVar[int]
    NEXT_AFTER_FIELD_NUMBER: _ClassVar[int]
    threads: _containers.RepeatedCompositeFieldContainer[RescuePage.Failed]
    child_workflow_ids: _containers.RepeatedScalarFieldContainer[str]
    next_after: str
    def __init__(self, threads: _Optional[_Iterable[_Union[RescuePage.Failed, _Mapping]]] = ..., child_workflow_ids: _Optional[_Iterable[str]] = ..., next_after: _Optional[str] = ...) -> None: ...
