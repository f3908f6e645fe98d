"""Running pytest on a user's project in a temporary folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    """Return every Python block of a page of the docs, by the file name in its first line."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return {re.match(r"# (\w+\.py)\n", block)[1]: block for block in blocks}


def run_pytest(folder, files, *words):
    """Write ``files`` and run pytest, with no plugins but ours and those that ``words`` name."""
    for name, text in files.items():
        (folder / name).write_text(text)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *words, "-p", "temporal_threads", "-rA", "--tb=short"],
        cwd=folder,
        env={**env, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )
    return done.stdout + done.stderr


def outcomes(report):
    """Return the outcome and name of each test in a report of ``run_pytest``, sorted."""
    return sorted(re.findall(r"^(PASSED|FAILED|ERROR) \S+::(\w+)", report, re.MULTILINE))
