from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TreeRequest(_message.Message):
    __slots__ = ("path", "workflows")
    PATH_FIELD_NUMBER: _ClassVar[int]
    WORKFLOWS_FIELD_NUMBER: _ClassVar[int]
    path: str
    workflows: int
    def __init__(self, path: _Optional[str] = ..., workflows: _Optional[int] = ...) -> None: ...

class TreeAnswer(_message.Message):
    __slots__ = ("root", "root_workflow_id", "census")
    class CensusEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ROOT_FIELD_NUMBER: _ClassVar[int]
    ROOT_WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    CENSUS_FIELD_NUMBER: _ClassVar[int]
    root: ThreadEntry
    root_workflow_id: str
    census: _containers.ScalarMap[str, int]
    def __init__(self, root: _Optional[_Union[ThreadEntry, _Mapping]] = ..., root_workflow_id: _Optional[str] = ..., census: _Optional[_Mapping[str, int]] = ...) -> None: ...

class ThreadEntry(_message.Message):
    __slots__ = ("path", "name", "status", "began", "ended", "workflow_id", "stack", "waits", "holds", "variables", "failure", "spawned", "children", "group", "notes", "retries")
    PATH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    SPAWNED_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    RETRIES_FIELD_NUMBER: _ClassVar[int]
    path: str
    name: str
    status: str
    began: float
    ended: float
    workflow_id: str
    stack: _containers.RepeatedCompositeFieldContainer[Source]
    waits: _containers.RepeatedCompositeFieldContainer[WaitEntry]
    holds: _containers.RepeatedCompositeFieldContainer[LockInterval]
    variables: _containers.RepeatedCompositeFieldContainer[VariableEntry]
    failure: FailureEntry
    spawned: int
    children: _containers.RepeatedCompositeFieldContainer[ThreadEntry]
    group: Group
    notes: _containers.RepeatedScalarFieldContainer[str]
    retries: int
    def __init__(self, path: _Optional[str] = ..., name: _Optional[str] = ..., status: _Optional[str] = ..., began: _Optional[float] = ..., ended: _Optional[float] = ..., workflow_id: _Optional[str] = ..., stack: _Optional[_Iterable[_Union[Source, _Mapping]]] = ..., waits: _Optional[_Iterable[_Union[WaitEntry, _Mapping]]] = ..., holds: _Optional[_Iterable[_Union[LockInterval, _Mapping]]] = ..., variables: _Optional[_Iterable[_Union[VariableEntry, _Mapping]]] = ..., failure: _Optional[_Union[FailureEntry, _Mapping]] = ..., spawned: _Optional[int] = ..., children: _Optional[_Iterable[_Union[ThreadEntry, _Mapping]]] = ..., group: _Optional[_Union[Group, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ..., retries: _Optional[int] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("count", "last_path", "last_name")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    LAST_PATH_FIELD_NUMBER: _ClassVar[int]
    LAST_NAME_FIELD_NUMBER: _ClassVar[int]
    count: int
    last_path: str
    last_name: str
    def __init__(self, count: _Optional[int] = ..., last_path: _Optional[str] = ..., last_name: _Optional[str] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("file", "line", "function")
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    file: str
    line: int
    function: str
    def __init__(self, file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ...) -> None: ...

class WaitEntry(_message.Message):
    __slots__ = ("kind", "what", "until", "workflow_id", "lock_id", "holders", "waiters")
    KIND_FIELD_NUMBER: _ClassVar[int]
    WHAT_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    LOCK_ID_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    WAITERS_FIELD_NUMBER: _ClassVar[int]
    kind: str
    what: str
    until: float
    workflow_id: str
    lock_id: str
    holders: _containers.RepeatedCompositeFieldContainer[HolderEntry]
    waiters: int
    def __init__(self, kind: _Optional[str] = ..., what: _Optional[str] = ..., until: _Optional[float] = ..., workflow_id: _Optional[str] = ..., lock_id: _Optional[str] = ..., holders: _Optional[_Iterable[_Union[HolderEntry, _Mapping]]] = ..., waiters: _Optional[int] = ...) -> None: ...

class HolderEntry(_message.Message):
    __slots__ = ("workflow_id", "token", "path", "name", "process")
    WORKFLOW_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    workflow_id: str
    token: int
    path: str
    name: str
    process: str
    def __init__(self, workflow_id: _Optional[str] = ..., token: _Optional[int] = ..., path: _Optional[str] = ..., name: _Optional[str] = ..., process: _Optional[str] = ...) -> None: ...

class VariableEntry(_message.Message):
    __slots__ = ("name", "payload", "size", "json")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    name: str
    payload: bytes
    size: int
    json: str
    def __init__(self, name: _Optional[str] = ..., payload: _Optional[bytes] = ..., size: _Optional[int] = ..., json: _Optional[str] = ...) -> None: ...

class FailureEntry(_message.Message):
    __slots__ = ("type", "message")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    type: str
    message: str
    def __init__(self, type: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class LockInterval(_message.Message):
    __slots__ = ("lock_id", "path", "name", "began", "ended", "token", "outcome")
    LOCK_ID_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    lock_id: str
    path: str
    name: str
    began: float
    ended: float
    token: int
    outcome: str
    def __init__(self, lock_id: _Optional[str] = ..., path: _Optional[str] = ..., name: _Optional[str] = ..., began: _Optional[float] = ..., ended: _Optional[float] = ..., token: _Optional[int] = ..., outcome: _Optional[str] = ...) -> None: ...

class OperatorInterval(_message.Message):
    __slots__ = ("path", "name", "kind", "began", "ended", "outcome", "failure")
    PATH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    path: str
    name: str
    kind: str
    began: float
    ended: float
    outcome: str
    failure: FailureEntry
    def __init__(self, path: _Optional[str] = ..., name: _Optional[str] = ..., kind: _Optional[str] = ..., began: _Optional[float] = ..., ended: _Optional[float] = ..., outcome: _Optional[str] = ..., failure: _Optional[_Union[FailureEntry, _Mapping]] = ...) -> None: ...

class JournalAnswer(_message.Message):
    __slots__ = ("threads", "spells", "threads_left_out", "spells_left_out", "operator_waits", "operator_waits_left_out")
    THREADS_FIELD_NUMBER: _ClassVar[int]
    SPELLS_FIELD_NUMBER: _ClassVar[int]
    THREADS_LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    SPELLS_LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_WAITS_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_WAITS_LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    threads: _containers.RepeatedCompositeFieldContainer[ThreadEntry]
    spells: _containers.RepeatedCompositeFieldContainer[LockInterval]
    threads_left_out: int
    spells_left_out: int
    operator_waits: _containers.RepeatedCompositeFieldContainer[OperatorInterval]
    operator_waits_left_out: int
    def __init__(self, threads: _Optional[_Iterable[_Union[ThreadEntry, _Mapping]]] = ..., spells: _Optional[_Iterable[_Union[LockInterval, _Mapping]]] = ..., threads_left_out: _Optional[int] = ..., spells_left_out: _Optional[int] = ..., operator_waits: _Optional[_Iterable[_Union[OperatorInterval, _Mapping]]] = ..., operator_waits_left_out: _Optional[int] = ...) -> None: ...

class TraceContext(_message.Message):
    __slots__ = ("fields",)
    class FieldsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.ScalarMap[str, str]
    def __init__(self, fields: _Optional[_Mapping[str, str]] = ...) -> None: ...
