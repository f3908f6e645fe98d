"""Each command line in the docs is one that ``temporal-threads`` or make accepts."""

import re
import shlex

import pytest
import typer

from temporal_threads.cli.app import app
from tests.docs.pages import DOCS, PAGES, ROOT, blocks, name_of

COMMAND = re.compile(r"^(?:\$ )?(?:\w+=\S+ )*(?:\.venv/bin/)?temporal-threads (.*)$", re.M)
COMMAND_LINES = sorted(
    {
        line
        for page in PAGES
        if page != DOCS / "reference" / "command-line.md"  # It shows the syntax, not examples.
        for block in blocks(page, "sh|console")
        for line in COMMAND.findall(block.replace("\\\n", " "))
    }
)


def parse(line):
    """Parse the words up to any operator of the shell, and run nothing."""
    words = shlex.split(re.split(r" (?:[|>&;]|2>)", line)[0], comments=True)
    command, context = typer.main.get_command(app), None
    while hasattr(command, "commands"):
        place = next(n for n, word in enumerate(words) if word in command.commands)
        context = command.make_context(command.name, words[: place + 1], parent=context)
        command, words = command.commands[words[place]], words[place + 1 :]
    command.make_context(command.name, words, parent=context)


def test_each_command_line_parses():
    assert len(COMMAND_LINES) > 20
    for line in COMMAND_LINES:
        try:
            parse(line)
        except Exception as error:
            pytest.fail(f"temporal-threads {line}: {error!r}")


@pytest.mark.parametrize("line", ["tree", "tree job --wacth", "lock stat perf bot"])
def test_a_wrong_command_line_does_not(line):
    with pytest.raises(Exception, match=r"(?i)missing|no such option|^$"):
        parse(line)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_each_make_target_and_benchmark_exists(page):
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M)
    text = page.read_text()
    named = re.findall(r"`make ([a-z-]+)", text)
    named += re.findall(r"^(?:\$ )?make ([a-z-]+)", "".join(blocks(page, "sh|console")), re.M)
    assert set(named) <= set(targets)
    for name in re.findall(r"make bench ARGS=(\w+)", text):
        assert (ROOT / "tests" / "benchmarks" / f"bench_{name}.py").exists()
