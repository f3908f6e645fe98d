"""A worker of the released version takes no commands, and a newer one then does."""

import pytest

from temporal_threads import ThreadControl
from temporal_threads_dev_server import DevServer
from tests.control.support import refusal
from tests.support import events, until
from tests.upgrade.conftest import release, today  # noqa: F401
from tests.upgrade.programs import Counting

pytestmark = pytest.mark.slow


@pytest.mark.starts_server
async def test_a_command_is_refused_until_the_worker_is_upgraded(release, today):  # noqa: F811
    async with DevServer() as server:
        options = [f"--address={server.address}", "--task-queue=q"]
        async with release.worker(*options) as client:
            handle = await client.start_workflow(Counting.run, id="counting", task_queue="q")
            await until(lambda: handle.query(Counting.total))
            control = ThreadControl(client, handle.id, timeout=60)
            assert await refusal(control.pause("0.2")) == (
                "old_worker: workflow counting runs on a version of temporal-threads that takes "
                "no commands: upgrade the workers of task queue q"
            )
            signals = await events(handle, "workflow_execution_signaled")
            assert "temporal-threads.command" not in {each.signal_name for each in signals}
        async with today.worker(*options):
            assert (await control.pause("0.2")).status == "paused"
            await handle.signal("resume", "")
            await control.resume("0.2")
            assert (await handle.result())[0] == 303
