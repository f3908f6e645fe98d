"""The programs whose histories are stored. One that has been recorded is never edited.

Each module has workflows, and ``async def play(stage)``, which runs them and checks their outcome.
It may set ``LIMITS``.
"""

from datetime import timedelta

from temporalio import workflow

from temporal_threads import ChildWorkflow

MINUTE = timedelta(minutes=1)
PLACEMENTS = (None, ChildWorkflow())


async def step(name: str) -> str:
    """An activity named ``name``: replay compares activities' types, and not their arguments.

    One whose name starts with "gate" runs until the stage opens it.
    """
    return await workflow.execute_activity(name, start_to_close_timeout=MINUTE)


async def forever() -> None:
    await workflow.wait_condition(lambda: False)
