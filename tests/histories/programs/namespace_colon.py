"""A lock namespace that has a colon is refused."""

from temporal_threads import Mutex, thread


@thread
async def main() -> str:
    try:
        await Mutex("db:eu").lock("users", 60)
    except ValueError:
        return "refused"
    return "locked"


async def play(stage):
    assert await stage.run(main) == "refused"
