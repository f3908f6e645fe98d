import asyncio
import re
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

SAMPLE = Path(__file__).parents[2] / "samples" / "tracing.py"


async def test_it_prints_one_trace_and_the_metrics(temporal_server, temporal):
    # The sample gets a process of its own, because it sets OpenTelemetry's global providers.
    command = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "temporal_threads.cli", "run", SAMPLE),
        *("--client", f"{SAMPLE}:connect", "--address", temporal_server.address),
        *("--lock-task-queue", f"{temporal.task_queue}-sample"),
        stdout=PIPE,
    )
    out = (await command.communicate())[0].decode()
    assert command.returncode == 0
    locked = ["    lock wait", "    lock hold"]
    assert re.findall(r"^(.*?) +\d+ ms", out, re.M) == [
        "thread entrypoint",
        *("  thread render", *locked),
        *("  thread startup", *locked),
        *("  thread scroll", *locked),
        *("  thread teleport", *locked),
        "  thread upload",
    ]
    assert re.findall(r"(\w+) +\d+ ms  failed", out) == ["teleport"]
    assert "lock.hold.duration (mutex, nightly, released): 4 times" in out
    assert "fan_out.items (upload, succeeded): 20" in out
