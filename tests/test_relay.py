import asyncio
import os
import time

import pytest

from tests.relay import Relay


@pytest.fixture
async def echo():
    """The address of a listener that sends back what it gets."""

    async def serve(reader, writer):
        while chunk := await reader.read(1 << 16):
            writer.write(chunk)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener:
        yield f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"


async def test_an_exchange_takes_at_least_the_round_trip(echo):
    with Relay(echo, round_trip=0.2) as relay:
        reader, writer = await asyncio.open_connection(*relay.address.split(":"))
        sent = time.monotonic()
        writer.write(b"x")
        assert await reader.read(1) == b"x"
        assert time.monotonic() - sent >= 0.2
    assert await reader.read() == b""
    writer.close()


@pytest.mark.timeout(40)
async def test_chunks_travel_together_and_in_order(echo):
    """If each chunk waited for the one before it, these would take minutes."""
    chunks = [os.urandom(100_000) for _ in range(200)]
    with Relay(echo, round_trip=1) as relay:
        reader, writer = await asyncio.open_connection(*relay.address.split(":"))
        for chunk in chunks:
            writer.write(chunk)
            await asyncio.sleep(0.001)
        writer.write_eof()
        assert await reader.read() == b"".join(chunks)
        writer.close()
