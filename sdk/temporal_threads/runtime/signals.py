"""The library's own signals: their names and types, and how a workflow sends and receives them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from google.protobuf.message import Message
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import FailureError

from temporal_threads import compat
from temporal_threads.runtime import wire

M = TypeVar("M", bound=Message)
T = TypeVar("T")


class Envelope(NamedTuple):
    """A signal that is ready to be sent, by a workflow or by a client."""

    name: str
    args: Sequence[RawValue]

    @property
    def size(self) -> int:
        """The bytes that its arguments take."""
        return sum(arg.payload.ByteSize() for arg in self.args)


@dataclass(frozen=True)
class Signal(Generic[M]):
    """A signal whose one argument is a protobuf message of type ``kind``.

    A signal that is ``clear`` bypasses the user's codec, so it must hold none of their values.
    """

    name: str
    kind: type[M]
    clear: bool = False

    def of(self, message: M) -> Envelope:
        """Put ``message`` in an envelope."""
        return Envelope(self.name, [wire.encode(message, clear=self.clear)])

    def listen(self, receive: Callable[[M], object]) -> None:
        """Call ``receive`` with each well-formed message that this workflow gets."""
        _listen(self.name, self.kind, 1, lambda message, _: receive(message))


@dataclass(frozen=True)
class ValueSignal(Generic[M]):
    """A signal with two arguments: a protobuf message, and a user's value as a payload."""

    name: str
    kind: type[M]

    def of(self, message: M, value: Payload) -> Envelope:
        """Put ``message`` and ``value`` in an envelope."""
        return Envelope(self.name, [wire.encode(message), RawValue(value)])

    def listen(self, receive: Callable[[M, Payload], object]) -> None:
        """Call ``receive`` with each well-formed message that this workflow gets, and its value."""
        _listen(self.name, self.kind, 2, lambda message, rest: receive(message, rest[0].payload))


def _listen(
    name: str, kind: type[M], arity: int, receive: Callable[[M, Sequence[RawValue]], object]
) -> None:
    def read(args: Sequence[object]) -> tuple[M, list[RawValue]]:
        raw = [arg for arg in args if isinstance(arg, RawValue)]
        if not len(args) == len(raw) == arity:
            raise ValueError(f"it has {len(args)} arguments, and should have {arity}")
        return wire.decode(raw[0], kind), raw[1:]

    def handle(args: Sequence[object]) -> None:
        if found := read_or_ignore(name, lambda: read(args)):
            receive(*found)

    workflow.set_signal_handler(name, compat.raw_signal_handler(handle, arity))


def read_or_ignore(name: str, read: Callable[[], T]) -> T | None:
    """Give what ``read`` makes of the signal called ``name``, or log it and give None.

    Anyone can send a workflow anything. A signal stays in the history, so one that failed the
    workflow task would fail it for ever.
    """
    try:
        return read()
    except (ValueError, RecursionError) as error:
        workflow.logger.warning("Ignored a malformed %r signal: %r", name[:100], error)
        return None


async def send(workflow_id: str, envelope: Envelope, *, run_id: str | None = None) -> None:
    """Signal another workflow, by a command that takes effect only if this task commits.

    Raises ``FailureError`` if that workflow has closed, or takes no more signals.
    """
    handle = workflow.get_external_workflow_handle(workflow_id, run_id=run_id)
    await handle.signal(envelope.name, args=envelope.args)


async def try_send(workflow_id: str, envelope: Envelope) -> None:
    """Signal a workflow that may have closed, in which case nobody needs the message."""
    with suppress(FailureError):
        await send(workflow_id, envelope)
