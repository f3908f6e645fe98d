"""Finding the servers' programs, and downloading ``temporal``."""

import os
import shutil
import sys
from pathlib import Path

import temporalio
from temporalio.testing import WorkflowEnvironment

from temporal_threads_dev_server.errors import ProgramNotFoundError


def find_program() -> Path | None:
    """Return ``$TEMPORAL_CLI``, else ``temporal`` beside the interpreter or on PATH, else None.

    Raises:
        ProgramNotFoundError: ``TEMPORAL_CLI`` is set, and is not an executable.
    """
    return _find("temporal", "TEMPORAL_CLI")


def find_time_skipping_program() -> Path | None:
    """Return the path of the time-skipping server's program, or None if there is none.

    That is ``$TEMPORAL_TEST_SERVER``, else ``temporal-test-server`` beside the interpreter or on
    PATH.

    Raises:
        ProgramNotFoundError: ``TEMPORAL_TEST_SERVER`` is set, and is not an executable.
    """
    return _find("temporal-test-server", "TEMPORAL_TEST_SERVER")


def _find(name: str, variable: str) -> Path | None:
    if chosen := os.environ.get(variable):
        found = shutil.which(chosen)
        if found is None:
            raise ProgramNotFoundError(
                f"{variable} is {chosen}, which is not an executable: correct it or unset it"
            )
    else:
        beside = Path(sys.executable).parent
        found = shutil.which(name, path=beside) or shutil.which(name)
    return Path(found).absolute() if found else None


async def download_program() -> Path:
    """Return the release that temporalio chooses, downloaded once into the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "temporal-threads" / temporalio.__version__
    if program := _downloaded(folder):
        return program
    folder.mkdir(parents=True, exist_ok=True)
    problem = "it left no program"
    try:
        # Starting a server is temporalio's only public way to download one.
        environment = await WorkflowEnvironment.start_local(download_dest_dir=str(folder))
        await environment.shutdown()
    except RuntimeError as error:
        problem = " ".join(str(error).split())
    if program := _downloaded(folder):
        return program
    raise ProgramNotFoundError(
        f"the temporal program is not on PATH, and downloading it failed ({problem}): "
        "install Temporal's CLI, or set TEMPORAL_CLI to its path"
    )


def _downloaded(folder: Path) -> Path | None:
    """Return the program in ``folder``, ignoring a download that temporalio has not finished."""
    return next((path for path in folder.glob("temporal*") if path.suffix != ".downloading"), None)
