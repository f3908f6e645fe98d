"""Waiting for a rate limit's tokens in workflow code."""

from __future__ import annotations

import asyncio

from temporal_threads.errors import ThreadsError
from temporal_threads.locks import tokens
from temporal_threads.locks.in_workflow.acquire import check_room_to_ask
from temporal_threads.locks.in_workflow.observer import LeaseObserver
from temporal_threads.locks.in_workflow.request import AnswerKind, LockAnswer, LockRequest
from temporal_threads.locks.in_workflow.request_table import RequestTable
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.tokens import Tokens
from temporal_threads.proto.locks_pb2 import Request
from temporal_threads.runtime.driver import checkpoint
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.timers import deadline_after
from temporal_threads.runtime.waiting import (
    RETRY,
    TIMED_OUT,
    Unserved,
    wait_deferring_cancel,
    wait_ignoring_cancel,
)
from temporal_threads.threads.scope import Ending
from temporal_threads.threads.tree import LocalTree, current_scope


async def take(address: Address, terms: Request, wait_timeout: float | None) -> Tokens | None:
    """Wait for tokens. Give None if ``terms`` has ``only_if_free``, and there are too few."""
    thread = current_scope().thread
    wait_ended = thread.run.part(LeaseObserver).wait_began(thread, address)
    try:
        taken = await _take(thread.run, address, terms, deadline_after(wait_timeout))
    except BaseException as error:
        wait_ended(error)
        raise
    wait_ended(taken)
    return taken


async def _take(
    run: Run, address: Address, terms: Request, deadline: float | None
) -> Tokens | None:
    while True:
        checkpoint(run)
        check_room_to_ask(run, f"taking tokens from {address.resource!r}")
        request = run.part(RequestTable).ask(address, terms)
        answer = await _next_answer(run, request, deadline)
        if answer == LockAnswer(AnswerKind.GRANTED) and request.is_open:
            await wait_deferring_cancel(run, request.close_without_release())
            return tokens.tokens_in(request.grant, terms)
        # The rate limit takes back any tokens that were on their way.
        await wait_deferring_cancel(run, request.release())
        if answer is TIMED_OUT:
            raise tokens.take_timed_out(address)
        if answer is RETRY or answer.kind in (AnswerKind.GRANTED, AnswerKind.GRANT_VOID):
            # The caller was paused when its grant came, or the workflow has been reset.
            continue
        if answer.kind is AnswerKind.BUSY:
            return None
        raise _error_for(run, request, answer)


async def _next_answer(
    run: Run, request: LockRequest, deadline: float | None
) -> LockAnswer | Unserved:
    """Wait for the answer. Withdraw if the caller is cancelled, or if the run ends without it."""
    scope, run_is_ending = run.part(LocalTree).top.scope, False

    async def withdraw(_: Ending) -> bool:
        nonlocal run_is_ending
        run_is_ending = True
        return await wait_ignoring_cancel(run, request.release())

    scope.add_finalizer(request, withdraw)
    try:
        answer = await request.next_answer(deadline)
    except asyncio.CancelledError:
        if run.alive():
            await wait_deferring_cancel(run, request.release())
            scope.remove_finalizer(request)
        raise
    if run_is_ending:
        raise asyncio.CancelledError
    scope.remove_finalizer(request)
    return answer


def _error_for(run: Run, request: LockRequest, answer: LockAnswer) -> ThreadsError:
    address = request.address
    if answer.kind is AnswerKind.QUEUE_FULL:
        return tokens.queue_is_full(address, answer.reason)
    if answer.kind is AnswerKind.TERMS_REFUSED:
        return tokens.terms_conflict(address, request.message, answer.reason, run.settings.tuning)
    return tokens.cannot_take(address, answer.reason)
