from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CarriedState(_message.Message):
    __slots__ = ("from_run_id", "sections", "for_retry")
    class Section(_message.Message):
        __slots__ = ("name", "message")
        NAME_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        name: str
        message: bytes
        def __init__(self, name: _Optional[str] = ..., message: _Optional[bytes] = ...) -> None: ...
    FROM_RUN_ID_FIELD_NUMBER: _ClassVar[int]
    SECTIONS_FIELD_NUMBER: _ClassVar[int]
    FOR_RETRY_FIELD_NUMBER: _ClassVar[int]
    from_run_id: str
    sections: _containers.RepeatedCompositeFieldContainer[CarriedState.Section]
    for_retry: bool
    def __init__(self, from_run_id: _Optional[str] = ..., sections: _Optional[_Iterable[_Union[CarriedState.Section, _Mapping]]] = ..., for_retry: bool = ...) -> None: ...

class CarriedVariables(_message.Message):
    __slots__ = ("variables",)
    class Entry(_message.Message):
        __slots__ = ("name", "payload", "secret")
        NAME_FIELD_NUMBER: _ClassVar[int]
        PAYLOAD_FIELD_NUMBER: _ClassVar[int]
        SECRET_FIELD_NUMBER: _ClassVar[int]
        name: str
        payload: bytes
        secret: bool
        def __init__(self, name: _Optional[str] = ..., payload: _Optional[bytes] = ..., secret: bool = ...) -> None: ...
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    variables: _containers.RepeatedCompositeFieldContainer[CarriedVariables.Entry]
    def __init__(self, variables: _Optional[_Iterable[_Union[CarriedVariables.Entry, _Mapping]]] = ...) -> None: ...

class EarlierRuns(_message.Message):
    __slots__ = ("count", "spawned")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SPAWNED_FIELD_NUMBER: _ClassVar[int]
    count: int
    spawned: int
    def __init__(self, count: _Optional[int] = ..., spawned: _Optional[int] = ...) -> None: ...
