"""The library, the idle pytest plugin and the dev server's processes, without POSIX."""

import asyncio
import ntpath
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from temporal_threads.cli import modules
from temporal_threads_dev_server.process import child_process, file_lock
from tests.support import until
from tests.testing.project import outcomes, run_pytest

UNRELATED = """
import os, sys

def test_it():
    assert not hasattr(os, "killpg") and sys.modules["fcntl"] is None
    loaded = [name for name in sys.modules if name.startswith(("temporal", "google.protobuf"))]
    assert loaded == ["temporal_threads_pytest"]
"""

SCRIPT = """
import asyncio, sys
from temporalio.client import Client
from temporal_threads import Mutex, ThreadsPlugin

async def main(address, name):
    client = await Client.connect(address, plugins=[ThreadsPlugin(lock_task_queue=name)])
    async with Mutex(name, client=client).lock("r", 60) as lease:
        print(await asyncio.to_thread(lambda: lease.token > 0))

asyncio.run(main(*sys.argv[1:]))
"""

SLEEPER = [sys.executable, "-I", "-S", "-c", "import time; time.sleep(600)"]


def test_an_unrelated_test_run_passes_and_does_not_import_the_library(tmp_path):
    report = run_pytest(tmp_path, {"test_it.py": UNRELATED})
    assert outcomes(report) == [("PASSED", "test_it")], report


def test_a_script_takes_a_lock(temporal_server, tmp_path):
    command = [sys.executable, "-c", SCRIPT, temporal_server.address, tmp_path.name]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=80)
    assert (ended.returncode, ended.stdout) == (0, "True\n"), ended.stderr


async def test_a_child_ends_with_its_block(monkeypatch):
    monkeypatch.delattr(os, "killpg")
    before = set(psutil.Process().children())
    async with child_process(SLEEPER, env={}, output=subprocess.DEVNULL) as process:
        started = set(psutil.Process().children()) - before
        assert process.returncode is None
    assert len(started) == 2
    assert not any(each.is_running() for each in started)


async def test_a_child_that_cannot_start_leaves_no_guard(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "killpg")
    before = set(psutil.Process().children())
    with pytest.raises(FileNotFoundError):
        async with child_process([str(tmp_path / "none")], env={}, output=subprocess.DEVNULL):
            pass
    assert set(psutil.Process().children()) <= before


async def test_a_child_ends_when_its_parent_is_killed():
    program = f"""
        import asyncio, os, subprocess
        from temporal_threads_dev_server.process import child_process
        del os.killpg

        async def main():
            async with child_process({SLEEPER}, env={{}}, output=subprocess.DEVNULL) as child:
                print(child.pid, flush=True)
                await child.wait()

        asyncio.run(main())
    """
    parent = await asyncio.create_subprocess_exec(
        sys.executable, "-E", "-c", textwrap.dedent(program), stdout=subprocess.PIPE
    )
    try:
        child = psutil.Process(int(await parent.stdout.readline()))
    finally:
        parent.kill()
        await parent.wait()

    async def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(has_ended)


@pytest.mark.parametrize("has_fcntl", [True, False])
def test_a_file_lock_has_one_holder(has_fcntl, monkeypatch, tmp_path):
    if not has_fcntl:
        monkeypatch.setitem(sys.modules, "fcntl", None)
    for _ in range(2):
        with file_lock(tmp_path / "a"), file_lock(tmp_path / "b"), pytest.raises(BlockingIOError):
            file_lock(tmp_path / "a").__enter__()


@pytest.mark.parametrize(
    ("target", "parts"),
    [
        (r"C:\flows\shop.py", (r"C:\flows\shop.py", None)),
        (r"C:\flows\shop.py:Refund", (r"C:\flows\shop.py", "Refund")),
    ],
)
def test_a_drive_is_not_taken_for_a_module(target, parts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os.path, "splitdrive", ntpath.splitdrive)
        assert modules.split_target(target) == parts
