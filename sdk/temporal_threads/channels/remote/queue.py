"""The inside of a channel that is in another workflow."""

from __future__ import annotations

from typing import Any, NoReturn

from temporalio.api.common.v1 import Payload

from temporal_threads.channels.queue import ChannelQueue
from temporal_threads.channels.remote.client import ChannelClient
from temporal_threads.proto.channels_pb2 import ChannelReference, Taken
from temporal_threads.runtime.run import Run
from temporal_threads.threads.tree import LocalTree
from temporal_threads.threads.value_type import ValueType


class RemoteQueue(ChannelQueue[Any]):
    """It has no values and no waiters of its own, and converts those that cross."""

    def __init__(self, run: Run, reference: ChannelReference, hint: object) -> None:
        super().__init__(
            run, reference.capacity, reference.name if reference.HasField("name") else None
        )
        self.reference = reference
        self.number = reference.number
        self.carries_signals = reference.carries_signals
        self.client = run.part(ChannelClient)
        self._tree = run.part(LocalTree)
        self._type = ValueType[object](str(self), hint)

    def dump(self, value: object) -> bytes:
        """Convert a value that is to be sent."""
        if self.carries_signals:
            raise self.signals_only_error("send")
        return self._type.dump(self._tree, value).SerializeToString()

    def load(self, taken: Taken) -> Any:
        self._serial = taken.serial
        return self._type.load(self._tree, Payload.FromString(taken.value))

    def serial_of_last_taken(self) -> int:
        return self._serial

    def put(self, value: object) -> NoReturn:
        raise self.needs_a_wait_error("await send(value, timeout=0) or select(..., timeout=0)")

    def get(self) -> NoReturn:
        raise self.needs_a_wait_error("await receive(timeout=0) or select(..., timeout=0)")

    def close(self) -> None:
        if self.carries_signals:
            raise self.signals_only_error("close")
        self.client.close(self.number)

    def reserve(self, most: int) -> int:
        return 0

    def give_back(self, value: object, serial: int) -> None:
        data = self._type.dump(self._tree, value).SerializeToString()
        self.client.give_back(Taken(channel=self.number, value=data, serial=serial))

    def needs_a_wait_error(self, instead: str) -> TypeError:
        return TypeError(
            f"{self} is in another workflow, and cannot answer without a wait: {instead}"
        )
