"""The help texts are complete, and the reference page that is made from them is up to date."""

from pathlib import Path

import pytest
from typer.main import get_command

from docs.command_line_reference import PROGRAM, commands, page
from temporal_threads.cli.app import app

PAGE = Path(__file__).parents[2] / "docs/reference/command-line.md"
COMMANDS = {PROGRAM: get_command(app), **dict(commands(get_command(app)))}


def test_the_committed_page_is_up_to_date():
    assert PAGE.read_text() == page(), "the page is stale: run `make docs-commands`"


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_and_all_its_parameters_have_help(name):
    command = COMMANDS[name]
    assert command.help
    assert [parameter.name for parameter in command.params if not parameter.help] == []
