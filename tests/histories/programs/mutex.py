"""Callers of one mutex: in turn, extending, refused, timed out and cancelled."""

from temporal_threads import LockTimeoutError, Mutex, spawn, thread
from tests.histories.programs import step

MUTEX, LOCK_ID = Mutex("ns"), "mutex:ns:r"


@thread
async def holder() -> int:
    async with MUTEX.lock("r", 60) as lease:
        await lease.extend(60)
        await step("gate-holds")
    return lease.token


@thread
async def impatient() -> list[str]:
    seen = [await step(f"tried-{await MUTEX.try_lock('r', 60)}")]
    try:
        await MUTEX.lock("r", 60, wait_timeout=0.2)
    except LockTimeoutError:
        seen.append(await step("timed-out"))
    return seen


@thread
async def waiter() -> int:
    lease = await MUTEX.lock("r", 60)
    await step("has-its-turn")
    await lease.unlock()
    return lease.token


async def forgets() -> None:
    await MUTEX.lock("r", 60)


@thread
async def forgetful() -> None:
    await spawn(forgets)
    await step("released-by-the-thread")


async def play(stage):
    first = await stage.start(holder, id="holder")
    await stage.reached("gate-holds")
    assert await stage.run(impatient, id="impatient") == ["tried-None", "timed-out"]
    await stage.queued(LOCK_ID, 1, 0)
    second = await stage.start(waiter, id="waiter")
    cancelled = await stage.start(waiter, id="cancelled")
    await stage.queued(LOCK_ID, 1, 2)
    await cancelled.cancel()
    await stage.failure(cancelled)
    stage.open("gate-holds")
    assert await first.result() < await second.result()
    await stage.run(forgetful, id="forgetful")
    await stage.queued(LOCK_ID, 0, 0)
