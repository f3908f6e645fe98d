"""Every example in the docs runs, and every link leads somewhere."""

import ast
import asyncio
import re
import sys
from asyncio.subprocess import PIPE
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from temporal_threads.cli.definitions import choose_workflow, find_definitions
from temporal_threads.cli.modules import load_module

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The examples on these pages are scripts and tests, and the tests of those features run them.
RUN_ELSEWHERE = {
    "README.md",
    "tutorial.md",
    "benchmark-jobs.md",
    "locks-from-scripts.md",
    "testing.md",
}

EXAMPLES = {
    f"{page.stem.replace('-', '_')}_{number}": code
    for page in PAGES
    if page.name not in RUN_ELSEWHERE
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S), 1)
}


@pytest.mark.parametrize("name", EXAMPLES)
async def test_example(name, temporal, temporal_server, tmp_path, monkeypatch):
    code = EXAMPLES[name]
    file = tmp_path / f"example_{name}.py"
    file.write_text(code.replace("localhost:7233", temporal_server.address))
    monkeypatch.chdir(tmp_path)
    if "asyncio.run(" in code:
        script = await asyncio.create_subprocess_exec(sys.executable, file, stderr=PIPE)
        _, errors = await script.communicate()
        assert script.returncode == 0, errors.decode()
        return
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    module = load_module(str(file))
    if hasattr(module, "connect"):
        client = await module.connect(target_host=temporal_server.address)
        assert await client.service_client.check_health()
        return
    found = find_definitions([module])
    with ThreadPoolExecutor(100) as executor:
        async with temporal.worker(found.workflows, found.activities, activity_executor=executor):
            result = await temporal.run(choose_workflow(module, None).run)
    # An example shows its result in a comment at the end of its return statement.
    if shown := re.findall(r"^ +(?:return .*|[\])])  # ([\[\"\d].*)$", code, re.M):
        assert result == ast.literal_eval(shown[-1])


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
