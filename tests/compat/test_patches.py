"""Pins where a run remembers the answers of ``workflow.patched``."""

import asyncio

from temporalio import workflow

from temporal_threads.compat.patches import patch_was_denied


@workflow.defn(sandboxed=False)
class Patches:
    @workflow.run
    async def run(self) -> list[bool]:
        if workflow.unsafe.is_replaying():
            workflow.patched("added later")
        await workflow.sleep(0.01)
        workflow.patched("taken")
        loop = asyncio.get_running_loop()
        return [patch_was_denied(loop, each) for each in ("added later", "taken", "never asked")]


async def test_only_a_patch_that_a_replay_did_not_find_is_denied(runner):
    assert await runner.run(Patches, max_cached_workflows=0) == [True, False, False]
