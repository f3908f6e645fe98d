"""Calling a fan-out's ``on_failed`` activity with the typed arguments that it declares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from temporalio import activity
from temporalio.converter import PayloadConverter
from temporalio.worker import ExecuteActivityInput, WorkerConfig

from temporal_threads import compat
from temporal_threads.errors import FanOutError
from temporal_threads.fanout import values
from temporal_threads.fanout.activity.definition import element_type
from temporal_threads.fanout.report import FailedItem
from temporal_threads.proto.fanout_pb2 import FailedItems
from temporal_threads.runtime import wire


def with_failed_items(input: ExecuteActivityInput, config: WorkerConfig) -> ExecuteActivityInput:
    """Replace the ``FailedItems`` that the workflow sent by the activity's own arguments."""
    hints = _parameter_hints(config)
    if input.executor is None or isinstance(input.executor, ThreadPoolExecutor):
        return replace(input, args=_arguments(input.args[0], hints))
    # Pickling loses an error's cause, and fails for some errors, so the other process makes them.
    return replace(input, fn=partial(_call_in_process, input.fn, hints), args=input.args[:1])


def _call_in_process(fn: Callable[..., object], hints: Sequence[Any], sent: object) -> None:
    fn(*_arguments(sent, hints))


def _parameter_hints(config: WorkerConfig) -> Sequence[Any]:
    """Give the running activity's hints. An interceptor may have wrapped its function."""
    name = activity.info().activity_type
    for registered in config.get("activities", ()):
        if compat.activity_definition(registered)[0] == name:
            return compat.activity_parameter_types(registered)
    raise FanOutError(
        f"on_failed cannot be a dynamic activity: register {name}() by its name", non_retryable=True
    )


def _arguments(sent: object, hints: Sequence[Any]) -> list[object]:
    message, converter = wire.decode(sent, FailedItems), activity.payload_converter()
    list_hint, *other_hints = hints or [None]
    item_hint = next(iter(get_args(element_type(list_hint))), None)
    items, failures = values.unpack_indexed(message.items), values.unpack(message.failures)
    failed = [
        _failed_item(
            converter, item, item_hint, index, values.deserialize_failure(converter, failure)
        )
        for (index, item), failure in zip(items.items(), failures, strict=True)
    ]
    if unreadable := [each.index for each in failed if each.unreadable]:
        activity.logger.warning(
            "%d failed items, such as item %d, do not convert to %s, and come without that type: "
            "check FailedItem.unreadable",
            len(unreadable),
            unreadable[0],
            getattr(item_hint, "__name__", item_hint),
        )
    remaining_hints = iter(other_hints)
    others = [
        values.deserialize(converter, [each], next(remaining_hints, None))[0]
        for each in values.unpack(message.args)
    ]
    return [failed, *others]


def _failed_item(
    converter: PayloadConverter, item: bytes, hint: type | None, index: int, error: BaseException
) -> FailedItem[object]:
    """Convert an item as far as possible. It may have failed just because it cannot be read."""
    for each in (hint, None):
        with suppress(Exception):
            read = values.deserialize(converter, [item], each)[0]
            return FailedItem(read, index, error, unreadable=each is not hint)
    return FailedItem(values.raw(item), index, error, unreadable=True)
