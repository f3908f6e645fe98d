"""Shortcuts past temporalio's own payload converters, for converting many small values.

Those converters start afresh for each value: they resolve its type hints, copy it deeply, and make
an encoder. A shortcut does such work once for each class, and gives the same JSON and the same
values. It raises for anything unusual or wrong, and the caller then asks the converter itself.

A shortcut remembers classes, which the sandbox makes anew for every run. So keep one no longer than
the run or the activity that it was made for.
"""

from __future__ import annotations

import dataclasses
import json
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import datetime
from enum import Enum
from typing import Any
from uuid import UUID

from google.protobuf.message import Message
from temporalio import converter as temporal
from temporalio.common import RawValue

_TRANSFER_MARK = "__temporal_transfer_type_converter"
_PYDANTIC_MODULE = "temporalio.contrib.pydantic"
_FIRST_PARTS = [
    temporal.BinaryNullPayloadConverter,
    temporal.BinaryPlainPayloadConverter,
    temporal.JSONProtoPayloadConverter,
    temporal.BinaryProtoPayloadConverter,
]
_DEFAULT_JSON_SETTINGS = vars(temporal.JSONPlainPayloadConverter())
# The parts before the JSON converter take the values of these types.
_NOT_JSON = (type(None), bytes, Message, RawValue)
_SCALARS = frozenset({int, float, str, bool, type(None)})
# A dataclass that is also one of these is not written as a dataclass.
_WRITTEN_OTHERWISE = (int, float, str, list, tuple, dict, datetime, type)

_encode = json.JSONEncoder(separators=(",", ":"), sort_keys=True, check_circular=False).encode
_decode = json.JSONDecoder().raw_decode


class UnusualValueError(Exception):
    """A value that only the converter itself can be trusted with."""


class JsonShortcut(ABC):
    """A faster way to the data of the ``json/plain`` payloads that a converter writes and reads."""

    def __init__(self) -> None:
        self._ordinary_types: set[type] = set()

    def write(self, value: object) -> bytes:
        """Give the JSON that the converter would write for ``value``."""
        if type(value) not in self._ordinary_types:
            if isinstance(value, _NOT_JSON) or hasattr(type(value), _TRANSFER_MARK):
                raise UnusualValueError
            # One of the sandbox's proxies may stand for any class.
            if value.__class__ is type(value):
                self._ordinary_types.add(type(value))
        return self._write(value)

    def reader(self, hint: type | None) -> Callable[[bytes], Any]:
        """Give a function that reads JSON as the converter would, with the type hint ``hint``."""
        if hint == RawValue or hasattr(hint, _TRANSFER_MARK):
            raise UnusualValueError
        return self._reader(Any if hint is None else hint)

    @abstractmethod
    def _write(self, value: object) -> bytes: ...

    @abstractmethod
    def _reader(self, hint: Any) -> Callable[[bytes], Any]: ...


def json_shortcut(converter: temporal.PayloadConverter) -> JsonShortcut | None:
    """Give a shortcut past a workflow's or activity's converter, which comes wrapped.

    There is one only for temporalio's default and pydantic converters, with their usual parts.
    """
    inner: Any = getattr(converter, "_inner_payload_converter", None)
    is_default = type(inner) is temporal.DefaultPayloadConverter
    if not is_default and type(inner).__module__ != _PYDANTIC_MODULE:
        return None
    *first, last = inner.converters.values()
    if [*map(type, first)] != _FIRST_PARTS:
        return None
    if type(last) is temporal.JSONPlainPayloadConverter and vars(last) == _DEFAULT_JSON_SETTINGS:
        return _DefaultShortcut()
    if type(last).__module__ == _PYDANTIC_MODULE and not getattr(last, "_to_json_options", True):
        return _PydanticShortcut(last)
    return None


class _PydanticShortcut(JsonShortcut):
    """The calls of pydantic that its converter makes, without the layers around them."""

    def __init__(self, json_converter: Any) -> None:
        super().__init__()
        self._json_converter = json_converter
        # pydantic's function is taken from the converter's module, to need no import of pydantic.
        self._module = json_converter.to_payload.__globals__

    def _write(self, value: object) -> bytes:
        data: bytes = self._module["to_json"](value)
        return data

    def _reader(self, hint: Any) -> Callable[[bytes], Any]:
        validator = self._json_converter._type_adapter(hint).validator
        read: Callable[[bytes], Any] = validator.validate_json
        return read


class _DefaultShortcut(JsonShortcut, temporal.JSONTypeConverter):
    """The default converter's JSON, with the fields of each dataclass looked up once."""

    def __init__(self) -> None:
        super().__init__()
        self._field_names: dict[type, list[str]] = {}
        self._field_hints: dict[type, dict[str, Any] | None] = {}

    def _write(self, value: object) -> bytes:
        return (repr(value) if type(value) is int else _encode(self._plain(value))).encode()

    def _plain(self, value: Any) -> Any:
        """Give ``value`` in the types that ``json`` writes by itself."""
        cls, plain = type(value), self._plain
        if (names := self._field_names.get(cls)) is not None:
            fields = {}
            for name in names:
                field = getattr(value, name)
                fields[name] = field if type(field) in _SCALARS else plain(field)
            return fields
        if cls in _SCALARS:
            return value
        if cls is list or cls is tuple:
            return [each if type(each) in _SCALARS else plain(each) for each in value]
        if cls is dict and _SCALARS.issuperset(map(type, value)):
            return {key: plain(each) for key, each in value.items()}
        if cls is datetime:
            return value.isoformat()
        if cls is UUID:
            return str(value)
        if issubclass(cls, Enum) and issubclass(cls, int | str):
            return value
        if not dataclasses.is_dataclass(cls) or issubclass(cls, _WRITTEN_OTHERWISE):
            raise UnusualValueError
        self._field_names[cls] = [field.name for field in dataclasses.fields(cls)]
        return plain(value)

    def _reader(self, hint: Any) -> Callable[[bytes], Any]:
        converters = [self]

        def read(data: bytes) -> Any:
            text = data.decode()
            value, end = _decode(text)
            if end != len(text):
                raise UnusualValueError
            return value if type(value) is hint else temporal.value_to_type(hint, value, converters)

        return read

    def to_typed_value(self, hint: Any, value: Any) -> Any:
        """Make an ordinary dataclass from its fields. temporalio converts everything else."""
        if type(value) is not dict or type(hint) is not type:
            return self.Unhandled
        if hint not in self._field_hints:
            self._field_hints[hint] = _ordinary_field_hints(hint)
        if (hints := self._field_hints[hint]) is None:
            return self.Unhandled
        fields = {}
        for name, field_hint in hints.items():
            if name in value:
                field = value[name]
                if type(field) is not field_hint:
                    field = temporal.value_to_type(field_hint, field, [self])
                fields[name] = field
        return hint(**fields)


def _ordinary_field_hints(cls: type) -> dict[str, Any] | None:
    """Give the hints of a dataclass's fields, if it has all of them as parameters."""
    if not dataclasses.is_dataclass(cls) or issubclass(cls, _WRITTEN_OTHERWISE):
        return None
    fields, hints = dataclasses.fields(cls), typing.get_type_hints(cls)
    return {each.name: hints[each.name] for each in fields} if all(f.init for f in fields) else None
