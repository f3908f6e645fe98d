"""Every example in the docs runs, and gives the result that it shows."""

import ast
import asyncio
import re
import sys
from asyncio.subprocess import PIPE
from concurrent.futures import ThreadPoolExecutor

import pytest

from temporal_threads.cli.definitions import choose_workflow, find_definitions
from temporal_threads.cli.modules import load_module
from tests.docs.pages import PAGES, blocks, name_of

# The blocks of these pages are fragments, scripts or parts of a project, so each has its own test.
OWN_TESTS = {
    "README.md": "tests/docs/test_readme.py",
    "docs/README.md": "tests/samples/test_first_samples.py",
    "docs/tutorial.md": "tests/docs/test_tutorial.py",
    "docs/guides/benchmark-jobs.md": "tests/samples/test_benchmark_jobs.py",
    "docs/guides/locks-from-scripts.md": "tests/samples/test_benchmark_jobs.py",
    "docs/guides/testing.md": "tests/testing/test_new_project.py",
}
# test_long_lived_guide.py runs these two.
ENTITY_FILES = ("# loyalty.py\n", "# test_loyalty.py\n")

EXAMPLES = {
    f"{page.parent.name}_{page.stem}_{number}".replace("-", "_"): code
    for page in PAGES
    if name_of(page) not in OWN_TESTS
    for number, code in enumerate(blocks(page, "python"), 1)
    if not code.startswith(ENTITY_FILES)
}


@pytest.mark.slow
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
