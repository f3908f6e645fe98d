"""Keeping lock messages out of the user's codec.

Workers with different codecs, and Go callers with none, can then share a lock.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Self

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    DataConverter,
    PayloadCodec,
    SerializationContext,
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


def needs_bypass(converter: DataConverter) -> bool:
    """Say whether ``converter`` has a codec that would be applied to lock messages."""
    codec = converter.payload_codec
    return codec is not None and not isinstance(codec, BypassCodec)


def with_bypass(converter: DataConverter) -> DataConverter:
    """Give ``converter`` with its codec, if it has one, wrapped in a ``BypassCodec``."""
    if converter.payload_codec is None or not needs_bypass(converter):
        return converter
    return replace(converter, payload_codec=BypassCodec(converter.payload_codec))
