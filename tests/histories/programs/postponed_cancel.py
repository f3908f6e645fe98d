"""Cancels that come during an operation which is seen through, and land at the next await."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Literal

from temporalio import workflow
from temporalio.exceptions import WorkflowAlreadyStartedError

from temporal_threads import (
    Channel,
    ChildWorkflow,
    Mutex,
    Variable,
    all_settled,
    select,
    spawn,
    thread,
)
from tests.histories.programs import forever, step

TOTAL = Variable("total", int)


@thread
async def mailbox() -> None:
    await forever()


@thread
async def ignores_cancel() -> None:
    with suppress(asyncio.CancelledError):
        await forever()


async def cancel_during(
    name: str,
    operation: Callable[[], Awaitable[object]],
    just_before: Callable[[], object] = lambda: None,
    *,
    whom: Literal["thread", "thread's task", "bare task"] = "thread",
) -> str:
    """Cancel code that is in ``operation``, and say where the cancel landed.

    Cancelling a thread's task is what ``asyncio.timeout`` does.
    """
    landed, task = "before", None

    async def victim() -> None:
        nonlocal landed, task
        landed, task = "during", asyncio.current_task()
        await operation()
        landed = "after"
        await forever()

    running = asyncio.create_task(victim()) if whom == "bare task" else spawn(victim)
    await workflow.wait_condition(lambda: landed == "during")
    just_before()
    (running if whom == "thread" else task).cancel()
    await all_settled(running)
    await step(f"{name}-{landed}")
    return landed


async def send_signal() -> None:
    await workflow.get_external_workflow_handle("mailbox").signal("note")


async def start_child() -> None:
    await workflow.start_child_workflow("ignores_cancel", id="child")


async def fail_to_start_child() -> None:
    with suppress(WorkflowAlreadyStartedError):
        await workflow.start_child_workflow("mailbox", id="mailbox")


@thread
async def writer() -> str:
    return await cancel_during("variable-write", lambda: TOTAL.add(1))


@thread
async def main() -> list[str]:
    TOTAL.declare(0)
    channel: Channel[int] = Channel()
    lease = await Mutex("ns").lock("r", 60)
    landings = [
        await cancel_during("unlock", lease.unlock),
        await cancel_during("signal", send_signal),
        await cancel_during("signal-from-bare-task", send_signal, whom="bare task"),
        await cancel_during("child-start", start_child),
        await cancel_during("failed-child-start", fail_to_start_child),
        await spawn(writer, placement=ChildWorkflow()),
    ]
    give = partial(channel.send_nowait, 1)
    for whom in ("thread", "thread's task", "bare task"):
        landings += [
            await cancel_during("receive", channel.receive, give, whom=whom),
            await cancel_during("send", lambda: channel.send(2), channel.receive_nowait, whom=whom),
            await cancel_during("select", lambda: select(channel), give, whom=whom),
        ]
    await step(f"total-{await TOTAL.get()}")
    return landings


async def play(stage):
    await stage.start(mailbox, id="mailbox")
    assert await stage.run(main) == ["after"] * 15
    await stage.reached("total-1")
