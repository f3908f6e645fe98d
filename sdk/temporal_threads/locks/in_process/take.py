"""Waiting for a rate limit's tokens in a script or an activity."""

from __future__ import annotations

import asyncio
import uuid
from contextlib import suppress

from temporalio.client import Client

from temporal_threads.locks import tokens
from temporal_threads.locks.background import in_background
from temporal_threads.locks.in_activity.running import present_client
from temporal_threads.locks.in_process.hosting import plugin_of
from temporal_threads.locks.in_process.rate_link import RateLink
from temporal_threads.locks.protocol import LAB_VERSION, Address, fit
from temporal_threads.locks.tokens import Tokens
from temporal_threads.proto.locks_pb2 import Notice, Request


async def take(
    client: Client, address: Address, terms: Request, wait_timeout: float | None
) -> Tokens | None:
    """Wait for tokens. Give None if ``terms`` has ``only_if_free``, and there are too few."""
    request = Request(version=LAB_VERSION, id=uuid.uuid4().hex, holder=fit(client.identity))
    request.MergeFrom(terms)
    tuning, plain = plugin_of(client).tuning, present_client(client)
    give_up = asyncio.Event()

    async def through_link() -> Notice | None:
        async with RateLink.shared(client, plain, address) as link:
            return await link.take(request, wait_timeout, give_up)

    async def withdraw() -> None:
        give_up.set()

    taking = in_background(through_link())
    try:
        answer = await asyncio.shield(taking)
    except asyncio.CancelledError:
        in_background(withdraw())
        # A script may exit next, so the withdrawal has to be on its way first.
        with suppress(Exception):
            await taking
        raise
    if answer is None:
        raise tokens.take_timed_out(address)
    if answer.kind == Notice.GRANTED:
        return tokens.tokens_in(answer, request)
    if answer.kind == Notice.BUSY:
        return None
    if answer.kind == Notice.QUEUE_FULL:
        raise tokens.queue_is_full(address, answer.reason)
    raise tokens.terms_conflict(address, request, answer.reason, tuning)
