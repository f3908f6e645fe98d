"""A run that waits for a pool moves between workers whose protobuf back ends differ."""

import asyncio
import json
import os
import subprocess
import sys
import zlib
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from google.protobuf.internal import api_implementation
from hypothesis import given
from hypothesis import strategies as st

from temporal_threads import ResourcePool
from temporal_threads.locks.in_workflow.checksums import checksum
from temporal_threads.proto.locks_pb2 import Request
from tests.locks.support import Lock
from tests.support import until
from tests.upgrade.labelled_caller import LABELS, LabelledCaller
from tests.upgrade.versions import ROOT

TEXT = st.text("ab_é\U0001f600\uffff\0", max_size=3)


@pytest.mark.skipif(api_implementation.Type() != "upb", reason="it compares with upb")
@given(st.dictionaries(TEXT, TEXT, max_size=6), st.integers(0, 2**40), st.booleans(), TEXT)
def test_the_checksum_is_the_one_that_the_release_makes_on_upb(labels, timeout_ms, free, holder):
    terms = Request(labels=labels, timeout_ms=timeout_ms, only_if_free=free, holder=holder)
    assert checksum(terms) == f"{zlib.crc32(terms.SerializeToString(deterministic=True)):08x}"


@asynccontextmanager
async def caller(version, back_end, *arguments):
    env = {"PYTHONPATH": str(version.root / "sdk")}
    env["PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"] = back_end
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tests.upgrade.labelled_caller", *arguments),
        cwd=ROOT,
        env=os.environ | env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    try:
        used, library = json.loads(await process.stdout.readline())
        assert used == back_end and Path(library).is_relative_to(version.root)
        yield
        process.stdin.close()
        assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def is_idle(run):
    return not (await run.describe()).raw_description.HasField("pending_workflow_task")


@pytest.mark.parametrize(("before", "after"), [("upb", "python"), ("python", "upb")])
async def test_a_run_of_the_release_goes_on_under_the_other_back_end(
    runner, temporal_server, release, today, before, after
):
    """The release is granted one request and leaves another waiting, for today's code to take."""
    lock, plugin = Lock(runner, "pool", "bots"), runner.temporal.plugin
    pool = ResourcePool(lock.namespace, "bots", client=runner.client)
    arguments = temporal_server.address, lock.namespace, plugin.lock_task_queue
    runner.temporal.know(LabelledCaller)
    async with plugin.serve_locks(runner.client):
        await pool.add("first", labels=LABELS)
        async with caller(release, before, *arguments):
            run = await runner.temporal.start("LabelledCaller", lock.namespace)
            await lock.until(1, 0)
            await pool.remove("first")
            await run.signal("go_on")
            await run.signal("go_on")
            [waiter] = (await lock.until(0, 1)).waiters
            # A worker that stops in the middle of a workflow task leaves it to time out.
            await until(lambda: is_idle(run))
        async with caller(today, after, *arguments):
            await pool.add("second", labels=LABELS)
            [holder] = (await lock.until(1, 0)).holders
            assert holder.request.id == waiter.request.id
            await run.signal("go_on")
            # The run is still open, so only a release with the right ID can end its lease.
            await lock.until(0, 0)
            await run.signal("go_on")
            await run.result()
        await lock.handle.terminate()
