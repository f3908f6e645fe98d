from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CarriedState(_message.Message):
    __slots__ = ("from_run_id", "sections")
    class Section(_message.Message):
        __slots__ = ("name", "message")
        NAME_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        name: str
        message: bytes
        def __init__(self, name: _Optional[str] = ..., message: _Optional[bytes] = ...) -> None: ...
    FROM_RUN_ID_FIELD_NUMBER: _ClassVar[int]
    SECTIONS_FIELD_NUMBER: _ClassVar[int]
    from_run_id: str
    sections: _containers.RepeatedCompositeFieldContainer[CarriedState.Section]
    def __init__(self, from_run_id: _Optional[str] = ..., sections: _Optional[_Iterable[_Union[CarriedState.Section, _Mapping]]] = ...) -> None: ...
