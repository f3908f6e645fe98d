"""Print the reference page of the command line, from the help texts of its typer app.

Typer's own generator cuts summaries short, shows Python types, and repeats the connection options
under every command. Its output also changes from one version of typer to the next.
"""

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from typer.main import get_command

from temporal_threads.cli.app import app

PROGRAM = "temporal-threads"
INTRODUCTION = f"""\
# Command line

<!-- Generated from the help texts by `make docs-commands`. Do not edit. -->

This page has every command of `{PROGRAM}`, with the text that `--help` prints. The guides to
[the command line](../guides/command-line.md) and to
[locks from scripts](../guides/locks-from-scripts.md) show the commands in use."""

# Help is plain text. On the page, options and environment variables are set as code.
CODE = re.compile(r"`[^`]*`|(?<![\w-])(--[a-z][a-z-]*|-[A-Za-z]\b|[A-Z]+(?:_[A-Z]+)+)")

# Typer does not export the classes of its commands and parameters.
Command = Any
Parameter = Any


def commands(group: Command, prefix: str = "") -> Iterator[tuple[str, Command]]:
    """Yield every command under ``group`` with its full name, each group before its commands."""
    for name, command in getattr(group, "commands", {}).items():
        yield prefix + name, command
        yield from commands(command, f"{prefix}{name} ")


def page() -> str:
    root: Command = get_command(app)
    rows = [
        (f"[`{name}`](#{name.replace(' ', '-')})", _marked(_paragraphs(command)[0]))
        for name, command in commands(root)
        if not hasattr(command, "commands")
    ]
    blocks = [INTRODUCTION, _table(("Command", "What it does"), rows), "## Every command"]
    blocks += map(_block, _paragraphs(root)[1:])
    blocks.append(_table(("Option", "Meaning"), map(_row, root.params)))
    common = {option.help for option in root.params}
    for name, command in commands(root):
        blocks += _section(name, command, common)
    return "\n\n".join(blocks) + "\n"


def _section(name: str, command: Command, common: set[str]) -> Iterator[str]:
    """Describe one command. Options whose help is in ``common`` are only named."""
    summary, *details = _paragraphs(command)
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each not in arguments]
    yield f"{'#' * (2 + name.count(' '))} {name}"
    yield _block(summary)
    if not hasattr(command, "commands"):
        usage = " ".join([PROGRAM, name, "[OPTIONS]", *map(_usage, arguments)])
        yield f"```text\n{usage}\n```"
    yield from map(_block, details)
    if own := [*arguments, *(each for each in options if each.help not in common)]:
        yield _table(("Argument or option", "Meaning"), map(_row, own))
    if names := [f"`{each.opts[0]}`" for each in options if each.help in common]:
        yield _fill(f"[Connection options](#every-command): {', '.join(names)}.")


def _paragraphs(command: Command) -> list[str]:
    return inspect.cleandoc(command.help).split("\n\n")


def _block(paragraph: str) -> str:
    """Render a paragraph of help.

    One that starts with a backspace, which keeps ``--help`` from wrapping it, is a title over two
    columns, and becomes a table.
    """
    if not paragraph.startswith("\b"):
        return _fill(_marked(paragraph))
    _, title, body = paragraph.split("\n", 2)
    entries = (re.split(r" {2,}", row.strip(), maxsplit=1) for row in re.split(r"\n  (?=\S)", body))
    rows = ((_marked(term), _marked(meaning)) for term, meaning in entries)
    return _table((title.removesuffix(":"), "Meaning"), rows)


def _usage(argument: Parameter) -> str:
    name: str = argument.metavar
    if name.endswith("..."):
        return name
    return (name if argument.required else f"[{name}]") + ("..." if argument.nargs < 0 else "")


def _spelling(option: Parameter) -> str:
    names = ", ".join(sorted(option.opts, key=lambda name: name.startswith("--")))
    return " / ".join([names, *option.secondary_opts])


def _row(parameter: Parameter) -> tuple[str, str]:
    meaning = _marked(parameter.help)
    if parameter.param_type_name == "argument":
        return f"`{parameter.metavar}`", meaning
    # Older versions of typer keep the range in the parameter's type.
    ranged = getattr(parameter, "type", parameter)
    low, high = getattr(ranged, "min", None), getattr(ranged, "max", None)
    if low is not None:
        meaning += f" At least {low}." if high is None else f" From {low} to {high}."
    default = parameter.default
    if parameter.is_flag:
        default = parameter.opts[0] if default else None
    if default not in (None, ""):
        meaning += f" Default: `{default}`."
    value = "" if parameter.is_flag else f" {parameter.metavar}"
    return f"`{_spelling(parameter)}{value}`", meaning


def _marked(text: str) -> str:
    return CODE.sub(lambda found: f"`{found[1]}`" if found[1] else found[0], " ".join(text.split()))


def _fill(text: str) -> str:
    return textwrap.fill(text, 110, break_long_words=False, break_on_hyphens=False)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in [header, *rows])
    return "\n".join([first, "|---|---|", *rest])


if __name__ == "__main__":
    print(page(), end="")
