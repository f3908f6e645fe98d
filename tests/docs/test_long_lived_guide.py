"""The entity workflow in the guide to long-lived workflows passes the test that the guide shows."""

import re

import pytest

from tests.testing.project import DOCS, outcomes, run_pytest

pytestmark = pytest.mark.slow


@pytest.mark.starts_server
def test_the_entity_passes_its_test(tmp_path):
    page = (DOCS / "guides/long-lived.md").read_text()
    files = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL))
    report = run_pytest(tmp_path, files, "-p", "asyncio")
    assert outcomes(report) == [("PASSED", "test_points_last_a_year")], report
