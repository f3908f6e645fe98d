"""A TCP relay on loopback that makes a server seem far away."""

import asyncio
import threading
from concurrent.futures import Future

from temporal_threads_dev_server.ports import HOST

_CHUNK_BYTES = 1 << 20


class Relay:
    """Passes each connection on to ``target``, and adds ``round_trip`` seconds to an exchange.

    Every chunk is delayed by half of that in each direction, and none waits for another, so the
    relay does not limit throughput. It runs on a thread of its own, so that a test's busy or
    blocked event loop adds nothing to the delay::

        with Relay(server.address, round_trip=0.1) as relay:
            client = await Client.connect(relay.address)

    ``round_trip`` may be changed while it runs. Leaving the block drops every connection.
    """

    def __init__(self, target, round_trip):
        host, port = target.rsplit(":", 1)
        if host != HOST:
            raise ValueError(f"a relay reaches only servers on {HOST}, not {target}")
        self.round_trip = round_trip
        self._target_port = int(port)
        self._connections = set()

    def __enter__(self):
        listening = Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(listening)], name="relay", daemon=True
        )
        self._thread.start()
        self.address = f"{HOST}:{listening.result()}"
        return self

    def __exit__(self, *exc_info):
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()

    async def _serve(self, listening):
        self._loop, self._stopped = asyncio.get_running_loop(), asyncio.Event()
        try:
            listener = await asyncio.start_server(self._accept, HOST, 0)
        except OSError as error:
            listening.set_exception(error)
            return
        listening.set_result(listener.sockets[0].getsockname()[1])
        await self._stopped.wait()
        # The connections' tasks are cancelled by asyncio.run.
        listener.close()

    def _accept(self, reader, writer):
        task = asyncio.create_task(self._connect(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)

    async def _connect(self, from_client, to_client):
        to_server = None
        try:
            from_server, to_server = await asyncio.open_connection(HOST, self._target_port)
            async with asyncio.TaskGroup() as tasks:
                for reader, writer in (from_client, to_server), (from_server, to_client):
                    in_flight = asyncio.Queue()
                    tasks.create_task(self._receive(reader, in_flight))
                    tasks.create_task(self._deliver(in_flight, writer))
        except* OSError:
            # One end is gone, and the other learns of that by being closed.
            pass
        finally:
            for writer in filter(None, (to_client, to_server)):
                writer.close()

    async def _receive(self, reader, in_flight):
        """Queue each chunk with the time that it is due. An empty one stands for the end."""
        chunk = None
        while chunk != b"":
            chunk = await reader.read(_CHUNK_BYTES)
            in_flight.put_nowait((self._loop.time() + self.round_trip / 2, chunk))

    async def _deliver(self, in_flight, writer):
        while True:
            due, chunk = await in_flight.get()
            await asyncio.sleep(due - self._loop.time())
            if not chunk:
                writer.write_eof()
                return
            writer.write(chunk)
            await writer.drain()
