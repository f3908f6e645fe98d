"""Installs work outside the checkout. These need a package index: run `make test-packaging`."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from temporal_threads_dev_server import find_program

ROOT = Path(__file__).parents[1]

INSPECT = """
import sys
from importlib.resources import files
import temporal_threads

assert not {"typer", "rich"} & sys.modules.keys(), "importing the library loads the command line"
assert temporal_threads.__file__.startswith(sys.prefix), temporal_threads.__file__
for package in ("temporal_threads", "temporal_threads_dev_server"):
    assert files(package).joinpath("py.typed").is_file(), package
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    [built] = folder.glob("*.whl")
    return built


def last_commit(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.starts_server
@pytest.mark.parametrize("source", [wheel, last_commit])
def test_an_install_runs_threads_and_a_lock(source, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-compile", source(tmp_path))
    program = shutil.copy(ROOT / "tests" / "cli" / "programs" / "greeting-flow.py", tmp_path)

    with socket.socket() as no_server:
        no_server.bind(("127.0.0.1", 0))
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "TEMPORAL_CLI": str(find_program()),
            "TEMPORAL_THREADS_LOCAL_ADDRESS": f"127.0.0.1:{no_server.getsockname()[1]}",
        }
        run(python, "-c", INSPECT, cwd=tmp_path, env=env)
        command = python.with_name("temporal-threads")
        printed = run(command, "run", program, '{"name": "Ada"}', cwd=tmp_path, env=env)
    assert printed.endswith("Hello, Ada 1\n")
