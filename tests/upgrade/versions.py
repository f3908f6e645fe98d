"""The two versions of the library, and worker processes that run one of them."""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from temporalio.client import Client

from tests.upgrade.programs import VERSION_VARIABLE

ROOT = Path(__file__).parents[2]
RELEASE_COMMIT = "43a9acc"

_SOURCE_FOLDERS = ["sdk", "dev-server"]
_START_SECONDS = 90
_STOP_SECONDS = 30


def export(commit: str, folder: Path) -> None:
    """Write the commit's library and dev server into ``folder``."""
    command = ["git", "-C", ROOT, "archive", commit, *_SOURCE_FOLDERS]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"the upgrade tests need the released commit {commit}, which git cannot read in "
            f"{ROOT}: use a full clone, or run `git fetch --unshallow` "
            f"({archive.stderr.decode().strip()})",
            pytrace=False,
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


@dataclass(frozen=True)
class Version:
    """A version of the library, whose source folders are in ``root``."""

    name: str
    root: Path

    @asynccontextmanager
    async def worker(self, *arguments: str, killed: bool = False) -> AsyncIterator[Client]:
        """Run ``tests.upgrade.worker`` on this version. Gives a plain client of its server.

        At the end it is stopped in order, unless it is to be ``killed``.
        """
        sources = [self.root / folder for folder in _SOURCE_FOLDERS]
        path = os.pathsep.join(map(str, sources))
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.upgrade.worker", *arguments),
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path, VERSION_VARIABLE: self.name},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        try:
            line = await asyncio.wait_for(process.stdout.readline(), _START_SECONDS)
            assert line, f"the {self.name!r} worker did not start: see the captured stderr"
            started = json.loads(line)
            files = [Path(file) for file in started["files"]]
            foreign = [file for file in files if not any(map(file.is_relative_to, sources))]
            assert files and not foreign, f"the {self.name!r} worker imported {foreign[:3]}"
            yield await Client.connect(started["address"])
            if killed:
                return
            process.stdin.close()
            status = await asyncio.wait_for(process.wait(), _STOP_SECONDS)
            assert status == 0, f"the {self.name!r} worker failed: see the captured stderr"
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
