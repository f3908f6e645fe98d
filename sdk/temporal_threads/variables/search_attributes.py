"""Keeping a search attribute equal to a variable."""

from __future__ import annotations

from datetime import datetime
from enum import Enum
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import SearchAttributeIndexedValueType, SearchAttributeKey

from temporal_threads import compat
from temporal_threads.errors import LimitError
from temporal_threads.runtime.run import Run
from temporal_threads.threads.cells import Cell
from temporal_threads.threads.tree import LocalTree
from temporal_threads.threads.value_type import ValueType

# The server fails a workflow that sets a larger value.
_MAX_VALUE_BYTES = 2048


class SearchAttributes:
    """Gathers one run's changes, so that many writes in a row add one event to the history."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._tree = run.part(LocalTree)
        self._changes: dict[SearchAttributeKey[Any], object] = {}

    def show(self, name: str, cell: Cell, payload: Payload) -> None:
        """Give the attribute of ``cell`` this value. Raises if the server would refuse it."""
        key = cell.search_attribute
        assert key is not None
        holder = f"variable {name!r}"
        value = _as_attribute(ValueType[object](holder, cell.hint).load(self._tree, payload), key)
        if value is not None and not _suits(value, key):
            raise TypeError(
                f"{holder} is shown as search attribute {key.name!r}, whose type is "
                f"{key.indexed_value_type.name}, and this {type(value).__name__} does not suit it"
                + ": give it a time zone"
                * isinstance(value, datetime)
            )
        if len(payload.data) > _MAX_VALUE_BYTES:
            raise LimitError(
                f"{holder} would take {len(payload.data):,} bytes, and its search attribute "
                f"{key.name!r} may have {_MAX_VALUE_BYTES:,}",
                limit="payload_bytes",
            )
        is_first = not self._changes
        self._changes[key] = value
        if self._tree.top.scope.closed:
            self._upsert()
        elif is_first:
            self._tree.top.scope.keep_open_until(self._run.spawn_system_task(self._upsert_soon()))

    async def _upsert_soon(self) -> None:
        await compat.loop_idle()
        self._upsert()

    def _upsert(self) -> None:
        changes, self._changes = self._changes, {}
        current = workflow.info().typed_search_attributes
        workflow.upsert_search_attributes(
            [
                key.value_unset() if value is None else key.value_set(value)
                for key, value in changes.items()
                if current.get(key) != value
            ]
        )


def _as_attribute(value: object, key: SearchAttributeKey[Any]) -> object:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, list | tuple):
        return [_as_attribute(each, key) for each in value] or None
    return float(value) if type(value) is int and key.value_type is float else value


def _suits(value: object, key: SearchAttributeKey[Any]) -> bool:
    if key.indexed_value_type is SearchAttributeIndexedValueType.KEYWORD_LIST:
        return isinstance(value, list) and all(isinstance(each, str) for each in value)
    if isinstance(value, datetime) and value.tzinfo is None:
        return False
    return isinstance(value, key.value_type) and isinstance(value, bool) == (key.value_type is bool)
