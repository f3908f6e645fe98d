"""Letting lock messages pass the user's codec by."""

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
    # A signal's or activity's arguments are all lock messages or none.
    if payloads and all(CLEAR in payload.metadata for payload in payloads):
        return list(payloads)
    return await step(payloads)


def needs_bypass(converter: DataConverter) -> bool:
    codec = converter.payload_codec
    return codec is not None and not isinstance(codec, BypassCodec)


def with_bypass(converter: DataConverter) -> DataConverter:
    if converter.payload_codec is None or not needs_bypass(converter):
        return converter
    return replace(converter, payload_codec=BypassCodec(converter.payload_codec))
