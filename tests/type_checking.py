"""Running mypy on a program whose mistakes are marked."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def check_with_mypy(source, tmp_path):
    """Assert that mypy finds an error in just those lines that end with ``# wrong``."""
    pytest.importorskip("mypy")
    program = tmp_path / "program.py"
    program.write_text(source)
    # From the checkout, so that it reads the project's settings and shares its cache.
    report = subprocess.run(
        [sys.executable, "-m", "mypy", program],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    flagged = {int(line) for line in re.findall(r"program\.py:(\d+): error", report.stdout)}
    wrong = {n for n, line in enumerate(source.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, report.stdout + report.stderr
