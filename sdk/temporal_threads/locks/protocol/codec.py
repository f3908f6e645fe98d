"""Keeping lock messages out of the user's codec and external storage.

Workers with different codecs and stores, and Go callers with none, can then share a lock.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    ExternalStorage,
    PayloadCodec,
    SerializationContext,
    StorageDriver,
    StorageDriverSelectContext,
    WithSerializationContext,
)

from temporal_threads.runtime.wire import CLEAR


class BypassCodec(PayloadCodec, WithSerializationContext):
    """Wraps the user's codec, and applies it to every payload that is not marked as clear."""

    def __init__(self, codec: PayloadCodec) -> None:
        self._codec = codec

    def with_context(self, context: SerializationContext) -> Self:
        if isinstance(self._codec, WithSerializationContext):
            return type(self)(self._codec.with_context(context))
        return self

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await _apply(self._codec.encode, payloads)

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await _apply(self._codec.decode, payloads)


async def _apply(
    step: Callable[[Sequence[Payload]], Awaitable[list[Payload]]], payloads: Sequence[Payload]
) -> list[Payload]:
    # Either all the arguments of a signal or an activity are lock messages, or none of them is.
    if payloads and all(CLEAR in payload.metadata for payload in payloads):
        return list(payloads)
    return await step(payloads)


@dataclass(frozen=True)
class _BypassSelector:
    """Leaves clear payloads in the history, and gives the others to the user's choice of driver."""

    storage: ExternalStorage

    def __call__(
        self, context: StorageDriverSelectContext, payload: Payload
    ) -> StorageDriver | None:
        if CLEAR in payload.metadata:
            return None
        select = self.storage.driver_selector
        return self.storage.drivers[0] if select is None else select(context, payload)


def needs_bypass(converter: DataConverter) -> bool:
    """Say whether ``converter`` has a codec or a store that would be applied to lock messages."""
    return with_bypass(converter) is not converter


def with_bypass(converter: DataConverter) -> DataConverter:
    """Give ``converter`` with its codec and its external storage made to skip clear payloads."""
    codec, storage = converter.payload_codec, converter.external_storage
    if codec is not None and not isinstance(codec, BypassCodec):
        converter = replace(converter, payload_codec=BypassCodec(codec))
    if storage is not None and not isinstance(storage.driver_selector, _BypassSelector):
        storage = replace(storage, driver_selector=_BypassSelector(storage))
        converter = replace(converter, external_storage=storage)
    return converter
