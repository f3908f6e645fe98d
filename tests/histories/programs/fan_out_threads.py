"""Items that are threads: one waits for a signal, one is retried and fails, one is cancelled."""

import asyncio
from datetime import timedelta

from temporalio import activity
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    ChildWorkflow,
    FailedItem,
    for_each,
    parallel_map,
    signal_channel,
    spawn,
    thread,
    wait_first,
)
from tests.histories.programs import step

TWICE = RetryPolicy(timedelta(milliseconds=10), maximum_attempts=2)
STORED = []


@thread
async def document(name: str) -> str:
    if name == "bad":
        raise ApplicationError("planned")
    if name in ("signed", "ignored"):
        await step(name)
        return await signal_channel("sign", str).receive()
    return name.upper()


@activity.defn
async def store(failures: list[FailedItem[str]]) -> None:
    STORED.extend(each.item for each in failures)


async def never_signed() -> None:
    options = {"placement": ChildWorkflow(), "retry_policy": TWICE}
    await for_each(document, ["bad", "ignored"], on_failed=store, **options)


@thread
async def main() -> list[str]:
    placement = ChildWorkflow(id="doc-{item}")
    results = await parallel_map(document, ["signed", "a"], placement=placement)
    await wait_first(spawn(never_signed), spawn(step, "gate-cancel"))
    return results


async def play(stage):
    handle = await stage.start(main)
    await stage.reached("signed")
    await stage.client.get_workflow_handle("doc-signed").signal("sign", "Ada")
    await stage.reached("ignored")
    while not STORED:
        await asyncio.sleep(0.02)
    stage.open("gate-cancel")
    assert await handle.result() == ["Ada", "A"]
    assert STORED == ["bad"]
