"""Three ways to call the mock API for each item, and a workflow that fans one of them out."""

import asyncio
import socket
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from temporal_threads import RateLimit, for_each, per_item

HOST = "127.0.0.1"


def _request(path):
    return f"GET /{path} HTTP/1.0\r\n\r\n".encode()


def _check(status_line):
    if b" 200 " not in status_line:
        raise ApplicationError("429 Too Many Requests")


async def _get(port, path):
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        writer.write(_request(path))
        _check(await reader.read())
    finally:
        writer.close()


@per_item
async def quick(n: int, port: int) -> None:
    await _get(port, "quick")


@per_item
def blocking(n: int, port: int) -> None:
    with socket.create_connection((HOST, port)) as connection:
        connection.sendall(_request("blocking"))
        _check(connection.makefile("rb").read())


@activity.defn
async def slow(n: int, port: int) -> None:
    await _get(port, "slow")


@workflow.defn
class CallApi:
    @workflow.run
    async def run(self, work: str, count: int, port: int, name: str, terms: dict | None) -> int:
        """Give the number of items that failed all their attempts."""
        report = await for_each(
            {"quick": quick, "blocking": blocking, "slow": slow}[work],
            range(count),
            port,
            rate=RateLimit("bench", name, **terms) if terms else None,
            tolerated_failures=None,
            retry_policy=RetryPolicy(timedelta(seconds=1), maximum_attempts=3),
            start_to_close_timeout=30,
        )
        return report.failed
