"""Each workflow goes wrong in its own way."""

import asyncio
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ApplicationError


@workflow.defn
class Bug:
    @workflow.run
    async def run(self) -> None:
        raise KeyError("[bold]missing")


@workflow.defn
class Parent:
    @workflow.run
    async def run(self, child: str) -> None:
        await workflow.execute_child_workflow(child)


@workflow.defn
class Refusal:
    @workflow.run
    async def run(self) -> None:
        raise ApplicationError("out of\nstock", type="Stock")


@workflow.defn
class MissingActivity:
    @workflow.run
    async def run(self) -> None:
        await workflow.execute_activity("absent", start_to_close_timeout=timedelta(minutes=1))


@workflow.defn
class Endless:
    @workflow.run
    async def run(self, clean_up_seconds: float) -> None:
        try:
            workflow.logger.info("waiting")
            await asyncio.Future()
        except asyncio.CancelledError:
            workflow.logger.info("cleaning up")
            await asyncio.sleep(clean_up_seconds)
            raise
