"""Observe processes that a test started."""

import asyncio
import subprocess


def children(pid: int) -> list[int]:
    return [child for child, parent in _living().items() if parent == pid]


def is_running(pid: int) -> bool:
    return pid in _living()


async def wait_until_gone(*pids: int) -> None:
    while _living().keys() & pids:
        await asyncio.sleep(0.05)


def _living() -> dict[int, int]:
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat="], text=True)
    rows = [line.split() for line in table.splitlines()]
    return {int(pid): int(parent) for pid, parent, state in rows if not state.startswith("Z")}
