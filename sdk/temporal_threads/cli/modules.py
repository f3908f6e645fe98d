"""Importing a user's file or module, under a name that the workflow sandbox can import again."""

import importlib
import importlib.util
import keyword
import os
import re
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from temporal_threads.cli.errors import CommandError, UsageError, local_error


def split_target(target: str) -> tuple[str, str | None]:
    """Split ``FILE_OR_MODULE[:NAME]``. The path of a file that exists is never split."""
    drive, rest = os.path.splitdrive(target)
    source, colon, name = rest.rpartition(":")
    if not colon or os.path.exists(target):
        return target, None
    return drive + source, name or None


def load_module(source: str) -> ModuleType:
    """Import a path as ``python FILE`` would find it, or a dotted name as ``python -m`` would.

    This runs the module's code, so ``source`` must come from the command line and never from a
    history or a message.
    """
    if source.endswith(".py") or os.path.dirname(source):
        name = _make_importable(source)
    elif all(part.isidentifier() for part in source.split(".")):
        name = source
        _search_first(Path.cwd())
    else:
        raise UsageError(f"{source!r} is neither a .py file nor a module name")
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no module {source}") from None
        raise local_error(f"cannot import {source}", error) from error


def _make_importable(source: str) -> str:
    """Return a module name for the file or package at ``source``, and make that name lead to it."""
    file = Path(source).resolve()
    if file.is_dir():
        file /= "__init__.py"
    if not file.is_file() or file.suffix != ".py":
        raise UsageError(f"there is no Python file or package at {source}")

    root = file.parent
    parts = [] if file.stem == "__init__" else [_identifier(file.stem)]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        parts.insert(0, root.name)
        root = root.parent
    if not parts:
        raise UsageError(f"{file.parent.name!r} cannot be the name of a package: rename it")
    name = ".".join(parts)

    if taken := sys.modules.get(parts[0]):
        other = getattr(taken, "__file__", None)
        if other is None or Path(other).resolve() not in (file, root / parts[0] / "__init__.py"):
            raise CommandError(
                f"cannot import {source}: the name {parts[0]} belongs to "
                f"{other or 'another module'}; rename one of them"
            )
    _search_first(root)
    # The file may import its neighbours by names that start at the project's root.
    sys.path.append(os.getcwd())
    sys.meta_path.insert(0, _FileFinder(name, file))
    return name


def _identifier(stem: str) -> str:
    # The sandbox writes the name into an import statement, which "my-flow" would break.
    name = re.sub(r"\W", "_", stem)
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"_{name}"


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


@dataclass(frozen=True)
class _FileFinder:
    """An import finder that maps one module name to one file, whatever that file is called."""

    name: str
    file: Path

    def find_spec(self, name: str, path: object, target: object = None, /) -> ModuleSpec | None:
        if name != self.name:
            return None
        return importlib.util.spec_from_file_location(name, self.file)
