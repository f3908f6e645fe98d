"""Listening to a user's signal that carries one value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from temporal_threads import compat
from temporal_threads.runtime.hints import admits_none

UNREADABLE: Any = object()


def listen(name: str, receive: Callable[[Payload], None]) -> None:
    """Give ``receive`` each such signal's value, starting with those that came earlier.

    A signal without arguments carries ``None``; arguments past the first are ignored, as in Go.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"a signal's name must be a non-empty string, not {name!r}")
    if workflow.get_signal_handler(name) is not None:
        raise ValueError(
            f"signal {name!r} already has a handler, channel or interrupt: give this one "
            "another name"
        )

    def handle(args: Sequence[Any]) -> None:
        value = args[0] if args else None
        if isinstance(value, RawValue):
            receive(value.payload)
        else:
            receive(workflow.payload_converter().to_payload(value))

    workflow.set_signal_handler(name, compat.raw_signal_handler(handle, 1))


def read(name: str, payload: Payload, hint: Any) -> Any:
    """Give the value of a signal. If it is not a ``hint``, log that and give ``UNREADABLE``."""
    try:
        value = workflow.payload_converter().from_payload(payload, hint)
        if value is None and not admits_none(hint):
            raise TypeError("the signal has no value")
        return value
    except Exception as error:
        # The error's own text is left out, as it may quote the value.
        workflow.logger.warning(
            "Skipped a %r signal whose payload is not a %s (%s)",
            name,
            getattr(hint, "__name__", hint),
            type(error).__name__,
        )
        return UNREADABLE
