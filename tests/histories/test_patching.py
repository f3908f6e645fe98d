"""The gate that docs/guides/contributing/compatibility.md shows."""

import sys
import types

from temporalio.worker import UnsandboxedWorkflowRunner

from temporal_threads.client.replay import ReplayChecker
from tests.testing.project import examples


async def test_only_a_gated_change_replays_and_only_forwards(temporal, monkeypatch):
    sources = examples("guides/contributing/compatibility.md")
    sources["ungated.py"] = sources["after.py"].replace('workflow.patched("remind-twice")', "True")
    runner, classes = UnsandboxedWorkflowRunner(), {}
    for file, source in sources.items():
        module = types.ModuleType(file.removesuffix(".py"))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(source, vars(module))
        classes[module.__name__] = module.Reminder
    for version in ("before", "after"):
        async with temporal.worker([classes[version]], workflow_runner=runner):
            await temporal.run("Reminder")
    histories = await temporal.histories()
    replays = {}
    for version, cls in classes.items():
        async with ReplayChecker.open(workflows=[cls], workflow_runner=runner) as replay:
            replays[version] = [await replay.divergence(each) is None for each in histories]
    assert replays == {"before": [True, False], "after": [True, True], "ungated": [False, False]}
