from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ChannelReference(_message.Message):
    __slots__ = ("number", "name", "capacity", "carries_signals")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    CARRIES_SIGNALS_FIELD_NUMBER: _ClassVar[int]
    number: int
    name: str
    capacity: int
    carries_signals: bool
    def __init__(self, number: _Optional[int] = ..., name: _Optional[str] = ..., capacity: _Optional[int] = ..., carries_signals: bool = ...) -> None: ...

class Steps(_message.Message):
    __slots__ = ("steps", "run_id", "spent_bytes", "short_of_bytes")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    SPENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHORT_OF_BYTES_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedCompositeFieldContainer[Step]
    run_id: str
    spent_bytes: int
    short_of_bytes: int
    def __init__(self, steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ..., run_id: _Optional[str] = ..., spent_bytes: _Optional[int] = ..., short_of_bytes: _Optional[int] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("ask", "withdraw", "fill", "give_back", "close")
    ASK_FIELD_NUMBER: _ClassVar[int]
    WITHDRAW_FIELD_NUMBER: _ClassVar[int]
    FILL_FIELD_NUMBER: _ClassVar[int]
    GIVE_BACK_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    ask: Ask
    withdraw: int
    fill: Fill
    give_back: Taken
    close: int
    def __init__(self, ask: _Optional[_Union[Ask, _Mapping]] = ..., withdraw: _Optional[int] = ..., fill: _Optional[_Union[Fill, _Mapping]] = ..., give_back: _Optional[_Union[Taken, _Mapping]] = ..., close: _Optional[int] = ...) -> None: ...

class Ask(_message.Message):
    __slots__ = ("id", "cases", "wants_credit", "cleans_up")
    class Case(_message.Message):
        __slots__ = ("channel", "value")
        CHANNEL_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        channel: int
        value: bytes
        def __init__(self, channel: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    CASES_FIELD_NUMBER: _ClassVar[int]
    WANTS_CREDIT_FIELD_NUMBER: _ClassVar[int]
    CLEANS_UP_FIELD_NUMBER: _ClassVar[int]
    id: int
    cases: _containers.RepeatedCompositeFieldContainer[Ask.Case]
    wants_credit: int
    cleans_up: bool
    def __init__(self, id: _Optional[int] = ..., cases: _Optional[_Iterable[_Union[Ask.Case, _Mapping]]] = ..., wants_credit: _Optional[int] = ..., cleans_up: bool = ...) -> None: ...

class Taken(_message.Message):
    __slots__ = ("channel", "value", "serial")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    channel: int
    value: bytes
    serial: int
    def __init__(self, channel: _Optional[int] = ..., value: _Optional[bytes] = ..., serial: _Optional[int] = ...) -> None: ...

class Fill(_message.Message):
    __slots__ = ("channel", "values")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    channel: int
    values: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, channel: _Optional[int] = ..., values: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Outcomes(_message.Message):
    __slots__ = ("outcomes", "credits", "more_bytes", "covers_shortage")
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    CREDITS_FIELD_NUMBER: _ClassVar[int]
    MORE_BYTES_FIELD_NUMBER: _ClassVar[int]
    COVERS_SHORTAGE_FIELD_NUMBER: _ClassVar[int]
    outcomes: _containers.RepeatedCompositeFieldContainer[Outcome]
    credits: _containers.RepeatedCompositeFieldContainer[Credit]
    more_bytes: int
    covers_shortage: bool
    def __init__(self, outcomes: _Optional[_Iterable[_Union[Outcome, _Mapping]]] = ..., credits: _Optional[_Iterable[_Union[Credit, _Mapping]]] = ..., more_bytes: _Optional[int] = ..., covers_shortage: bool = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("id", "kind", "index", "received", "error_type", "error_text", "error_limit")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        WITHDRAWN: _ClassVar[Outcome.Kind]
        SENT: _ClassVar[Outcome.Kind]
        RECEIVED: _ClassVar[Outcome.Kind]
        CLOSED: _ClassVar[Outcome.Kind]
        RAISED: _ClassVar[Outcome.Kind]
        CANCEL_IS_DUE: _ClassVar[Outcome.Kind]
    WITHDRAWN: Outcome.Kind
    SENT: Outcome.Kind
    RECEIVED: Outcome.Kind
    CLOSED: Outcome.Kind
    RAISED: Outcome.Kind
    CANCEL_IS_DUE: Outcome.Kind
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    ERROR_TYPE_FIELD_NUMBER: _ClassVar[int]
    ERROR_TEXT_FIELD_NUMBER: _ClassVar[int]
    ERROR_LIMIT_FIELD_NUMBER: _ClassVar[int]
    id: int
    kind: Outcome.Kind
    index: int
    received: Taken
    error_type: str
    error_text: str
    error_limit: str
    def __init__(self, id: _Optional[int] = ..., kind: _Optional[_Union[Outcome.Kind, str]] = ..., index: _Optional[int] = ..., received: _Optional[_Union[Taken, _Mapping]] = ..., error_type: _Optional[str] = ..., error_text: _Optional[str] = ..., error_limit: _Optional[str] = ...) -> None: ...

class Credit(_message.Message):
    __slots__ = ("channel", "count")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    channel: int
    count: int
    def __init__(self, channel: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...
