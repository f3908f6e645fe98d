"""A workflow for the tests of ``replay``, which change one of its lines to make it diverge."""

from datetime import timedelta

from temporalio import activity, workflow


@activity.defn
async def pack(label: str) -> None: ...


@activity.defn
async def ship(label: str) -> None: ...


@workflow.defn
class Shipping:
    @workflow.run
    async def run(self, label: str) -> None:
        steps = [pack, ship]
        for step in steps:
            await workflow.execute_activity(
                step,
                label,
                activity_id=f"{workflow.info().workflow_id}-{steps.index(step)}",
                start_to_close_timeout=timedelta(minutes=1),
            )
