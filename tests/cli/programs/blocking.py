"""An activity that no cancel can reach."""

import threading
from datetime import timedelta

from temporalio import activity, workflow


@activity.defn
def block() -> None:
    activity.logger.info("blocking")
    threading.Event().wait()


@workflow.defn
class Blocking:
    @workflow.run
    async def run(self) -> None:
        await workflow.execute_activity(block, start_to_close_timeout=timedelta(hours=1))
