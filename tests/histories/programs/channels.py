"""Who is woken, and in what order, by channels, select and a wait group."""

from temporal_threads import Channel, WaitGroup, go, select, select_nowait, spawn, thread
from tests.histories.programs import step


@thread
async def main() -> list[str]:
    jobs, done, group = Channel[str](), Channel[str](capacity=4), WaitGroup()

    async def work(name: str) -> None:
        async for job in jobs:
            await done.send(await step(f"{name}-{job}"))
        group.done()

    group.add(2)
    go(work, "x")
    go(work, "y")
    for job in "abc":
        await jobs.send(job)
    jobs.close()
    await group.wait()
    seen = sorted(done.receive_nowait()[-1] for _ in range(3))
    try:
        await select(done, timeout=0.01)
    except TimeoutError:
        seen.append((await select(done, spawn(step, "thread"))).value)
    await select(done.sending("sent"))
    seen.append(await step(select_nowait(done).value))
    return seen


async def play(stage):
    assert await stage.run(main) == ["a", "b", "c", "thread", "sent"]
