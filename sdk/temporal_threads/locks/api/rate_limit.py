"""The rate limit."""

from __future__ import annotations

import math
from collections.abc import Coroutine
from typing import Any

from temporalio.client import Client

from temporal_threads.locks.api.base import BaseLock, checked_integer, checked_priority
from temporal_threads.locks.api.call import try_answer_seconds
from temporal_threads.locks.in_process import take as in_process
from temporal_threads.locks.in_workflow import take as in_workflow
from temporal_threads.locks.protocol import Address, rates
from temporal_threads.locks.protocol.terms import (
    DEFAULT_PRIORITY,
)
from temporal_threads.locks.status.results import LockStatus
from temporal_threads.locks.tokens import Tokens, take_timed_out
from temporal_threads.proto.locks_pb2 import NamedRate, Rate, Request
from temporal_threads.runtime.durations import Duration, seconds


class RateLimit(BaseLock):
    """One budget of tokens for every workflow, activity and script in a Temporal namespace.

    In any t seconds on its own clock, it grants at most ``burst + rate * t / per`` tokens. All its
    callers must state the same burst and the same pace, as ``rate=1`` and ``rate=60, per=60`` do.
    Its queue has the limits of a lock's queue, less 240 KB.

    Args:
        namespace: The lock namespace, which keeps these names apart from others. It cannot contain
            a colon.
        name: The name of the rate limit.
        rate: How many tokens it gains, evenly, in each ``per``. This may be a fraction, and the
            pace may be up to 1,000,000 tokens a second.
        per: The period of ``rate``.
        burst: How many tokens it can save up. The default is those of one second, rounded up. It
            may be up to 1,000,000,000, if that refills within 100 years.
        client: A connected client. Scripts and activities must pass it, and workflow code must not.
    """

    def __init__(
        self,
        namespace: str,
        name: str,
        *,
        rate: float,
        per: Duration = 1,
        burst: int | None = None,
        client: Client | None = None,
    ) -> None:
        super().__init__(namespace, client=client)
        self._address = Address("rate", namespace, name)
        if isinstance(rate, bool) or not isinstance(rate, int | float):
            raise TypeError(f"rate must be a number, not {rate!r}")
        self._terms = Rate(rate=rate, per_seconds=seconds(per, "per", positive=True), burst=1)
        rates.check_rate(self._terms)
        if burst is None:
            burst = math.ceil(1e9 / rates.token_ns(self._terms))
        self._terms.burst = checked_integer(burst, "burst", 1, rates.MAX_BURST)
        rates.check_rate(self._terms)

    def __repr__(self) -> str:
        return f"RateLimit({self.namespace!r}, {self.name!r}, {rates.as_arguments(self._terms)})"

    @property
    def name(self) -> str:
        """The name of the rate limit."""
        return self._address.resource

    @property
    def rate(self) -> float:
        """How many tokens it gains in each ``per``."""
        return self._terms.rate

    @property
    def per(self) -> float:
        """The period of ``rate``, in seconds."""
        return self._terms.per_seconds

    @property
    def burst(self) -> int:
        """How many tokens it can save up."""
        return self._terms.burst

    async def take(
        self,
        count: int = 1,
        *,
        priority: int = DEFAULT_PRIORITY,
        wait_timeout: Duration | None = None,
    ) -> Tokens:
        """Wait for ``count`` tokens. There is nothing to release afterwards.

        Waiters go by priority, and then in order of arrival. A small take does not pass a large one
        that waits. Cancelling the caller withdraws its request.

        A request that is delivered twice takes nothing more, because the rate limit remembers its
        latest 1,800 grants for two minutes.

        A script or an activity is granted its tokens up to a second ahead, and waits out the rest
        itself. A more urgent caller cannot take those tokens. While it queues, it asks again when
        its turn is near, and each time that its wait has doubled. If a caller in another process
        withdraws, it moves up only when it next asks, and others may use the tokens meanwhile.

        Args:
            count: How many tokens to take. A large take costs no more than a small one.
            priority: From 1, which goes first, to 5. The default is 3.
            wait_timeout: How long to wait for the tokens. None waits for ever.

        Raises:
            ValueError: ``count`` is more than the burst.
            LockTimeoutError: ``wait_timeout`` passed first.
            LockError: The rate limit is in use with another pace or burst.
            LimitError: Its queue is full.
        """
        wait = None if wait_timeout is None else seconds(wait_timeout, "wait_timeout")
        if taken := await self._take(count, priority, wait):
            return taken
        raise take_timed_out(self._address)

    async def try_take(self, count: int = 1, *, priority: int = DEFAULT_PRIORITY) -> Tokens | None:
        """Take ``count`` tokens if they are there and nobody is ahead, or else return None.

        The arguments and errors are those of ``take``. It raises ``LockTimeoutError`` only if the
        rate limit does not answer within 30 s.
        """
        return await self._take(count, priority, 0)

    async def status(self) -> LockStatus:
        """Return the waiters, and in ``rate`` the terms in force and the available tokens.

        ``rate`` is None if no terms are in force, as when the rate limit is not running. Workflow
        code has to call this in an activity.
        """
        return await self._status(self._address)

    def _request_for(self, count: int, priority: int) -> Request:
        """Check the arguments of a take, and give a request that has them."""
        self._check_namespace()
        checked_integer(count, "count", 1, rates.MAX_BURST)
        request = Request(rate=self._terms, count=count, priority=checked_priority(priority))
        rates.check_take(request)
        return request

    def _take(
        self, count: int, priority: int, wait: float | None
    ) -> Coroutine[Any, Any, Tokens | None]:
        request = self._request_for(count, priority)
        request.only_if_free = wait == 0
        client = self._checked_client()
        if request.only_if_free:
            wait = try_answer_seconds(client)
        if client is None:
            return in_workflow.take(self._address, request, wait)
        return in_process.take(client, self._address, request, wait)


def describe_rate_limit(limit: RateLimit) -> NamedRate:
    """Check that the calling code may use ``limit``, and describe it for ``rate_limit_from``."""
    limit._check_namespace()
    limit._checked_client()
    namespace, name = (n.encode(errors="surrogatepass") for n in (limit.namespace, limit.name))
    return NamedRate(namespace=namespace, name=name, terms=limit._terms)


def rate_limit_from(message: NamedRate, client: Client | None) -> RateLimit:
    """Make the rate limit that another process has described."""
    namespace, name = (n.decode(errors="surrogatepass") for n in (message.namespace, message.name))
    terms = message.terms
    return RateLimit(
        namespace, name, rate=terms.rate, per=terms.per_seconds, burst=terms.burst, client=client
    )
