"""Reading the result that an operator gives a thread, as the type that the thread returns."""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from google.protobuf.json_format import Parse
from google.protobuf.message import Message
from temporalio import workflow
from temporalio.api.common.v1 import Payload

from temporal_threads.runtime.hints import admits_none
from temporal_threads.runtime.text import clip


class WrongResultError(Exception):
    """A result does not fit its thread. The message completes a sentence about that thread."""


def read_result(code: Callable[..., object], payload: Payload) -> Any:
    """Give ``payload`` as a value of the type that ``code`` returns, or as it is if none is named.

    No error quotes the converter's own, as that may quote the value.
    """
    try:
        hint = _result_type(code)
    except Exception as error:
        raise WrongResultError(
            f"has a return type that cannot be looked up, so no result can be checked: {error}"
        ) from None
    kind = clip(hint.__name__ if isinstance(hint, type) else str(hint))
    try:
        value = _convert(payload, hint)
    except Exception as error:
        raise WrongResultError(
            f"returns {kind}, and the result is not of that type (the converter raised "
            f"{type(error).__name__})"
        ) from None
    if value is None and not admits_none(hint):
        raise WrongResultError(f"returns {kind}, so it needs a result")
    if not _is_instance(value, hint) or (
        _is_json(payload) and _was_altered(json.loads(payload.data), value)
    ):
        raise WrongResultError(f"returns {kind}, and the result is not of that type")
    return value


def _result_type(code: Any) -> Any:
    while isinstance(code, partial):
        code = code.func
    code = inspect.unwrap(code if inspect.isroutine(code) else type(code).__call__)
    annotations = getattr(code, "__annotations__", {})
    if "return" not in annotations:
        return Any
    # The parameters are left out, as their types may be imported only for type checkers.
    only_return = SimpleNamespace(__annotations__={"return": annotations["return"]})
    type_parameters = {each.__name__: each for each in getattr(code, "__type_params__", ())}
    hint = get_type_hints(only_return, code.__globals__, type_parameters)["return"]
    if not inspect.iscoroutinefunction(code):
        origin = get_origin(hint)
        awaitable = origin in (Awaitable, Coroutine) or hasattr(origin, "__await__")
        hint = get_args(hint)[-1] if awaitable else Any
    return (hint.__bound__ or Any) if isinstance(hint, TypeVar) else hint


def _convert(payload: Payload, hint: Any) -> Any:
    if _is_json(payload) and isinstance(hint, type) and issubclass(hint, Message):
        return Parse(payload.data, hint())
    converter = workflow.payload_converter()
    return converter.from_payload(payload) if hint is Any else converter.from_payload(payload, hint)


def _is_json(payload: Payload) -> bool:
    return payload.metadata.get("encoding") == b"json/plain"


def _is_instance(value: object, hint: Any) -> bool:
    """Only the converter for JSON looks at the type. Those for bytes and protobuf do not."""
    try:
        return not isinstance(hint, type) or isinstance(value, hint)
    except TypeError:
        # Such a class as a TypedDict cannot be asked.
        return True


def _was_altered(given: object, value: object) -> bool:
    """Whether the converter made ``given`` fit: it rounds 1.5 to an int, and drops unknown keys."""
    if isinstance(given, int | float) and type(value) in (int, float, bool):
        return given != value or isinstance(given, bool) != isinstance(value, bool)
    if isinstance(given, list) and isinstance(value, list | tuple):
        return any(map(_was_altered, given, value))
    if isinstance(given, dict) and dataclasses.is_dataclass(value):
        value = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
        return any(key not in value or _was_altered(given[key], value[key]) for key in given)
    if isinstance(given, dict) and isinstance(value, Mapping):
        return any(_was_altered(given[key], value[key]) for key in given if key in value)
    return False
