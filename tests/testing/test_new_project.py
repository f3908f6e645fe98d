"""The fixtures and the examples in the docs, used from a project with no configuration."""

import re

import pytest

from tests.testing.project import DOCS, examples, outcomes, run_pytest

FICKLE = """
import pytest
from temporalio import workflow

@workflow.defn(sandboxed=False)
class Fickle:
    @workflow.run
    async def run(self) -> None:
        if not workflow.unsafe.is_replaying():
            await workflow.sleep(0.001)

async def test_fickle(temporal, temporal_worker):
    await temporal_worker([Fickle])
    await temporal.run(Fickle.run)

@pytest.mark.asyncio(loop_scope="session")
async def test_on_another_loop(temporal, temporal_worker):
    with pytest.raises(RuntimeError, match="same loop scope"):
        await temporal_worker([Fickle])
    temporal.replay_at_exit = False
    async with temporal.worker([Fickle]):
        await temporal.run(Fickle.run)
"""


@pytest.mark.slow
@pytest.mark.starts_server
def test_the_manuals_examples_in_strict_mode(tmp_path):
    report = run_pytest(tmp_path, examples("guides/testing.md"), "-p", "asyncio")
    assert outcomes(report) == [
        ("FAILED", "test_no_deposit_is_lost"),
        ("PASSED", "test_a_total"),
        ("PASSED", "test_deposit_and_close"),
        ("PASSED", "test_deposits_wait_for_the_account"),
        ("PASSED", "test_one_deposit"),
        ("PASSED", "test_three_monthly_fees"),
    ], report
    shown = re.search(
        r"```text\n(AssertionError.*?)```", (DOCS / "guides/testing.md").read_text(), re.S
    )
    for line in shown[1].splitlines():
        assert line in report


@pytest.mark.starts_server
def test_a_nondeterministic_workflow_fails_its_test_in_auto_mode(tmp_path):
    report = run_pytest(tmp_path, {"test_it.py": FICKLE}, "-p", "asyncio", "--asyncio-mode=auto")
    assert outcomes(report) == [
        ("ERROR", "test_fickle"),
        ("PASSED", "test_fickle"),
        ("PASSED", "test_on_another_loop"),
    ], report
    assert "(Fickle) does not replay at event 5, TimerStarted" in report


def test_a_project_with_no_async_plugin_is_left_alone(tmp_path):
    files = {
        "test_it.py": "import psutil\ndef test_it(): assert not psutil.Process().children()",
        # `python -m` puts the folder first on the path, and None makes an import fail.
        "hide.py": "import sys\nsys.modules['pytest_asyncio'] = None",
    }
    report = run_pytest(tmp_path, files, "-p", "hide", "-W", "error")
    assert outcomes(report) == [("PASSED", "test_it")], report
