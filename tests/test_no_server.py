"""The selection and the guard of ``make test-quick``, tried on a small project."""

from pathlib import Path

from tests.testing.project import outcomes, run_pytest

TESTS = """
import subprocess, sys
import pytest
from temporal_threads_dev_server import DevServer

START = "import asyncio, temporal_threads_dev_server as d; asyncio.run(d.DevServer().start())"

@pytest.fixture
def indirect(temporal_server): ...

def test_plain(): ...

def test_through_a_fixture(indirect): ...

def test_in_its_body(): DevServer()

@pytest.mark.starts_server
def test_marked(): ...

@pytest.mark.starts_server(False)
def test_exempted(): DevServer()

def test_unmarked_in_a_subprocess(): subprocess.run([sys.executable, "-c", START])

def test_after_the_culprit(): ...
"""


def test_only_tests_without_a_server_are_selected_and_one_that_starts_a_server_fails(tmp_path):
    plugin = Path(__file__).with_name("no_server.py").read_text()
    report = run_pytest(tmp_path, {"test_it.py": TESTS, "quick.py": plugin}, "-p", "quick")
    assert outcomes(report) == [
        ("FAILED", "test_unmarked_in_a_subprocess"),
        ("PASSED", "test_after_the_culprit"),
        ("PASSED", "test_exempted"),
        ("PASSED", "test_plain"),
    ], report
    assert "mark it with @pytest.mark.starts_server" in report
