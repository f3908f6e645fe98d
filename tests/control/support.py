"""Commanding a test's workflows as an operator does."""

import pytest

from temporal_threads import ThreadCommandError, ThreadControl
from tests.support import until


def control_of(runner, handle, **options):
    return ThreadControl(runner.client, handle.id, **{"timeout": 60, **options})


async def rescues(runner, control, count=1):
    """Wait until that many threads await rescue, and return them."""

    async def look():
        found = await control.awaiting_rescue()
        return found if len(found) == count else None

    return await runner.temporal.unless_task_fails(until(look))


async def refusal(command):
    """Await a command that must be refused, and return its reason and message in one string."""
    with pytest.raises(ThreadCommandError) as raised:
        await command
    return f"{raised.value.reason}: {raised.value}"
