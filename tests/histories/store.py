"""The programs, and where their recordings are."""

import importlib
import pkgutil
from pathlib import Path

from temporal_threads import ThreadsPlugin
from temporal_threads.cli.definitions import find_definitions
from temporal_threads.cli.history_files import read_history
from temporal_threads.client.replay import ReplayChecker
from tests.histories import programs

RECORDED = Path(__file__).with_name("recorded")
NAMES = [module.name for module in pkgutil.iter_modules(programs.__path__)]


def program(name):
    return importlib.import_module(f"{programs.__name__}.{name}")


def files(name, folder=RECORDED):
    return sorted((folder / name).glob("*.json"))


async def divergences(name, folder=RECORDED, **options):
    """One line for each history of the program that today's library does not reproduce."""
    module = program(name)
    options.setdefault("workflows", find_definitions([module]).workflows)
    plugin = ThreadsPlugin(limits=getattr(module, "LIMITS", None))
    async with ReplayChecker.open(plugins=[plugin], namespace="default", **options) as replay:
        return [
            f"{file.name} {found}"
            for file in files(name, folder)
            if (found := await replay.divergence(read_history(str(file), None)))
        ]
