"""Observe processes that a test started."""

import asyncio

import psutil


def children(pid: int) -> list[int]:
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def wait_until_gone(*pids: int) -> None:
    while any(map(is_running, pids)):
        await asyncio.sleep(0.05)
