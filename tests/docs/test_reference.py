"""The reference shows every public name, and all that it shows has a docstring."""

import re
from importlib import metadata

import griffe
import pytest
import yaml

import temporal_threads
import temporal_threads.testing
import temporal_threads_dev_server
from tests.docs.pages import DOCS, ROOT

# Each mkdocstrings directive, with the options that are indented under it.
SHOWN = {
    path: (yaml.safe_load(config) or {}).get("options", {})
    for page in (DOCS / "reference").glob("*.md")
    for path, config in re.findall(r"^::: (\S+)\n((?: +.*\n)*)", page.read_text(), re.M)
}


@pytest.fixture(scope="module")
def source():
    """The packages as mkdocstrings reads them, which finds the docstrings of fields too."""
    loader = griffe.GriffeLoader(search_paths=[ROOT / "sdk", ROOT / "dev-server"])
    for package in {path.split(".")[0] for path in SHOWN}:
        loader.load(package)
    return loader.modules_collection


@pytest.mark.parametrize(
    "module",
    [temporal_threads, temporal_threads.testing, temporal_threads_dev_server],
    ids=lambda module: module.__name__,
)
def test_every_public_name_is_in_the_reference(module):
    assert [name for name in module.__all__ if f"{module.__name__}.{name}" not in SHOWN] == []


def test_everything_in_the_reference_has_a_docstring(source):
    shown = []
    for path, options in SHOWN.items():
        shown.append(source[path])
        members = source[path].all_members
        public = [name for name in members if not name.startswith("_")]
        shown += [members[name] for name in options.get("members", public) or ()]
    assert [thing.path for thing in shown if not thing.docstring] == []


def test_the_version_is_the_installed_one():
    assert temporal_threads.__version__ == metadata.version("temporal-threads")
