"""Making a client's workflow handles skip time while their results are awaited."""

from __future__ import annotations

from functools import partial
from typing import Any

from temporalio.client import (
    Client,
    Interceptor,
    OutboundInterceptor,
    StartWorkflowInput,
    WorkflowHandle,
)

from temporal_threads.testing.clock import SkippingClock


def with_skipping(client: Client, clock: SkippingClock) -> Client:
    """Return a copy of ``client`` that gives each workflow that it starts a ``SkippingHandle``."""
    config = client.config()
    config["interceptors"] = [*config["interceptors"], _SkippingInterceptor(clock)]
    return Client(**config)


class _SkippingInterceptor(Interceptor):
    def __init__(self, clock: SkippingClock) -> None:
        self._clock = clock

    def intercept_client(self, next: OutboundInterceptor) -> OutboundInterceptor:
        return _SkippingOutbound(next, self._clock)


class SkippingHandle(WorkflowHandle[Any, Any]):
    """A handle whose ``result`` skips time."""

    clock: SkippingClock

    async def result(self, **options: Any) -> Any:
        return await self.clock.skip_until_closed(self.id, partial(super().result, **options))


class _SkippingOutbound(OutboundInterceptor):
    def __init__(self, next: OutboundInterceptor, clock: SkippingClock) -> None:
        super().__init__(next)
        self._clock = clock

    async def start_workflow(self, input: StartWorkflowInput) -> WorkflowHandle[Any, Any]:
        handle = SkippingHandle.__new__(SkippingHandle)
        vars(handle).update(vars(await super().start_workflow(input)), clock=self._clock)
        return handle
