"""Leases that expire, are revoked, and outlive their workflow."""

from temporal_threads import LockLostError, Mutex, thread
from temporal_threads.locks import protocol
from temporal_threads.proto.locks_pb2 import Revoke
from tests.histories.programs import forever, step

LOCK_ID = "mutex:ns:r"


@thread
async def holder(name: str, seconds: float) -> str:
    try:
        async with Mutex("ns").lock("r", seconds, grace=1):
            await step(name)
            await forever()
    except LockLostError:
        return await step("lost")
    return "kept"


@thread
async def blockless() -> None:
    await Mutex("ns").lock("r", 3, grace=1)
    await forever()


async def play(stage):
    assert await stage.run(holder, "expires", 3, id="expires") == "lost"
    assert "is lost" in str(await stage.failure(await stage.start(blockless, id="blockless")))
    terminated = await stage.start(holder, "terminated", 60, id="terminated")
    await stage.reached("terminated")
    await terminated.terminate()
    revoked = await stage.start(holder, "revoked", 60, id="revoked")
    await stage.reached("revoked")
    revoke = protocol.encode(Revoke(version=1))
    await stage.lock(LOCK_ID).signal("revoke-lock-event", revoke)
    assert await revoked.result() == "lost"
    await stage.queued(LOCK_ID, 0, 0)
