from pathlib import Path

import pytest

from temporal_threads.cli.definitions import find_definitions
from temporal_threads.cli.errors import CommandError
from temporal_threads.cli.modules import load_module
from temporal_threads.cli.serving import serving

FLOW = """
from temporalio import workflow

@workflow.defn
class Flow:
    @workflow.run
    async def run(self) -> str:
        return WORD
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("a/1 flow.py", {"a/1 flow.py": "from words import WORD", "a/words.py": ""}),
        ("shop/flow.py", {"shop/flow.py": "from .words import WORD", "shop/__init__.py": ""}),
        ("shop.flow", {"shop/flow.py": "from .words import WORD", "shop/__init__.py": ""}),
        ("shop/", {"shop/__init__.py": "from .words import WORD"}),
    ],
)
async def test_the_sandbox_can_import_it_again(cli_client, source, files, tmp_path):
    write({name: text and text + FLOW for name, text in files.items()})
    write({"a/words.py": "WORD = 'found'", "shop/words.py": "WORD = 'found'"})
    name = tmp_path.name
    async with serving(cli_client, find_definitions([load_module(source)]), name):
        assert await cli_client.execute_workflow("Flow", id=name, task_queue=name) == "found"


async def test_a_module_that_the_sandbox_refuses_shows_where(cli_client):
    write({"flow.py": f"import pathlib\nWORD = pathlib.Path.cwd()\n{FLOW}"})
    with pytest.raises(CommandError, match="Failed validating workflow Flow: Restricted") as caught:
        async with serving(cli_client, find_definitions([load_module("flow.py")]), "refused"):
            pass
    assert "WORD = pathlib.Path.cwd()" in caught.value.traceback


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("absent.py", "no Python file or package at absent.py"),
        ("absent.flow", "no module absent.flow"),
        ("not a name", "neither a .py file nor a module name"),
        ("json.py", "the name json belongs to"),
        ("needy", "cannot import needy: ModuleNotFoundError: No module named 'absent'"),
        ("typo.py", "cannot import typo.py: SyntaxError"),
    ],
)
def test_what_cannot_be_loaded_is_named(source, said):
    write({"json.py": "", "needy.py": "import absent", "typo.py": "def"})
    with pytest.raises(CommandError, match=said):
        load_module(source)


def test_two_files_cannot_share_a_name():
    write({"a/flow.py": "", "b/flow.py": ""})
    assert load_module("a/flow.py") is load_module("a/flow.py")
    with pytest.raises(CommandError, match=r"the name flow belongs to .*a/flow\.py"):
        load_module("b/flow.py")
