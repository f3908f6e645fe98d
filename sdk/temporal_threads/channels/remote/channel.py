"""The channel that a child workflow gets in place of its parent's."""

from __future__ import annotations

from typing import Any

from temporal_threads.channels.channel import Channel
from temporal_threads.channels.remote.queue import RemoteQueue
from temporal_threads.channels.remote.selecting import select_remotely
from temporal_threads.runtime.driver import checkpoint, waiting_for
from temporal_threads.runtime.durations import Duration
from temporal_threads.runtime.timers import deadline_after


class RemoteChannel(Channel[Any]):
    """Each call that waits is a select with one case. Those that cannot wait raise."""

    def __init__(self, queue: RemoteQueue) -> None:
        super().__init__()
        self._queue = self.remote = queue

    def __len__(self) -> int:
        raise self.remote.needs_a_wait_error("share a count in a Variable instead of len()")

    @property
    def closed(self) -> bool:
        raise self.remote.needs_a_wait_error("send or receive, and catch ChannelClosedError")

    async def send(self, value: Any, *, timeout: Duration | None = None) -> None:
        run, queue = self._run, self.remote
        deadline = deadline_after(timeout)
        checkpoint(run)
        queue.client.check_reach()
        credit = queue.client.credit[queue.number]
        # During a rest, earlier sends may be waiting that this one must not pass.
        if credit.is_usable and not run.pauses.resting and credit.try_send(queue.dump(value)):
            return
        with waiting_for(run, self._why_sending_waits):
            if await select_remotely(run, [self.sending(value)], deadline) is None:
                raise TimeoutError(f"nothing received from {self} within the timeout")

    async def receive(self, *, timeout: Duration | None = None) -> Any:
        with waiting_for(self._run, self._why_receiving_waits):
            picked = await select_remotely(self._run, [self], deadline_after(timeout))
        if picked is None:
            raise TimeoutError(f"nothing was sent on {self} within the timeout")
        if picked.closed:
            raise self.remote.closed_error("receive from")
        return picked.value
