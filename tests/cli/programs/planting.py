"""A workflow that uses its argument as every name that a history can hold."""

import contextlib
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from temporal_threads import spawn


@workflow.defn
class Planting:
    @workflow.run
    async def run(self, name: str) -> None:
        await spawn(workflow.sleep, 0.001, name=name)
        with contextlib.suppress(ActivityError):
            await workflow.execute_activity(
                name,
                summary=name,
                start_to_close_timeout=timedelta(minutes=1),
                retry_policy=RetryPolicy(maximum_attempts=1),
            )
        raise ApplicationError("planted text", type=name)
