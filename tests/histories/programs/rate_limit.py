"""A rate limit with a workflow and a script as callers, which is terminated and has a successor."""

from datetime import datetime

from temporal_threads import LockTimeoutError, RateLimit, thread

TERMS = {"rate": 1, "per": 2, "burst": 2}
LOCK_ID = "rate:ns:r"


@thread
async def main() -> list[float]:
    limit = RateLimit("ns", "r", **TERMS)
    times = [(await limit.take(2)).granted_at]
    assert await limit.try_take(2) is None
    try:
        await limit.take(2, priority=1, wait_timeout=0.2)
    except LockTimeoutError:
        times.append((await limit.take()).granted_at)
    return list(map(datetime.timestamp, times))


async def play(stage):
    first, second = await stage.run(main)
    assert second >= first + 2
    limit = RateLimit("ns", "r", **TERMS, client=stage.client)
    await limit.take()
    await stage.lock(LOCK_ID).terminate()
    assert await limit.try_take() is None
    await limit.take()
