"""Continue-as-new: it is issued once, features take part in it, and finalizers are told of it."""

import asyncio

import pytest
from temporalio import workflow
from temporalio.exceptions import ApplicationError
from temporalio.worker import Interceptor, WorkflowInboundInterceptor, WorkflowOutboundInterceptor

from temporal_threads import scope, signal_channel, spawn, thread
from temporal_threads.runtime.continuation import Continuation, Participant
from temporal_threads.runtime.run import current_run
from temporal_threads.threads.tree import current_scope
from tests.support import forever, note


class Steps(Participant):
    def __init__(self):
        self.seen = []

    def on_request(self, request):
        self.seen.append("request")
        return request

    async def settle(self, request):
        self.seen.append("settle")

    def carry(self, request):
        request.args = [[*self.seen, "carry"]]
        return request


@thread
async def continues_once(seen: list[str]) -> list[str]:
    if seen:
        return seen
    steps = Steps()
    current_run().part(Continuation).join(steps)

    async def child():
        await note("child")
        steps.seen.append("child")

    async def finalizer(ending):
        steps.seen.append(ending.name)
        return False

    spawn(child)
    current_scope().add_finalizer("test", finalizer)
    workflow.continue_as_new([])


async def test_a_participant_is_called_before_and_after_the_threads_end(replaying_runner):
    assert await replaying_runner.run(continues_once, []) == [
        "request",
        "child",
        "CONTINUES_AS_NEW",
        "settle",
        "carry",
    ]


@thread
async def ends_a_block(how: str) -> str:
    told = []

    async def finalizer(ending):
        told.append(ending.name)
        return False

    try:
        async with scope(timeout=0.001 if how == "times out" else None):
            current_scope().add_finalizer("test", finalizer)
            if how == "fails":
                raise ApplicationError("on purpose")
            await (forever() if how == "times out" else asyncio.sleep(0))
    except (ApplicationError, TimeoutError):
        pass
    return told[0]


@pytest.mark.parametrize(
    ("how", "ending"), [("returns", "RETURNED"), ("fails", "CUT_SHORT"), ("times out", "CUT_SHORT")]
)
async def test_a_finalizer_learns_why_its_scope_ends(runner, how, ending):
    assert await runner.run(ends_a_block, how) == ending


class CountsContinues(Interceptor):
    """Adds one to the next run's argument each time that it sees the call."""

    def workflow_interceptor_class(self, input):
        class Outbound(WorkflowOutboundInterceptor):
            calls = 0

            def continue_as_new(self, input):
                self.calls += 1
                input.args = [self.calls]
                super().continue_as_new(input)

        class Inbound(WorkflowInboundInterceptor):
            def init(self, outbound):
                super().init(Outbound(outbound))

        return Inbound


@thread
async def continues_with_a_signal_unread(calls: int) -> list[int]:
    channel = signal_channel("value", int)
    if calls:
        return [calls, await channel.receive()]
    await workflow.wait_condition(lambda: len(channel) > 0)
    workflow.continue_as_new(0)


async def test_a_users_interceptor_sees_it_once_though_signals_are_carried(runner):
    root = continues_with_a_signal_unread
    async with runner.running(root, 0, interceptors=[CountsContinues()]) as handle:
        await handle.signal("value", 7)
        assert await runner.result(handle) == [1, 7]
