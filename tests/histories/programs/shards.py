"""Shards in both placements."""

from temporal_threads import Shard, run_sharded, thread
from tests.histories.programs import PLACEMENTS, step


@thread
async def job(shard: Shard, letters: str) -> str:
    return await step("".join(shard.take(letters)))


@thread
async def main() -> list[list[str]]:
    return [await run_sharded(job, "abcd", nb_threads=2, placement=at) for at in PLACEMENTS]


async def play(stage):
    first, second = await stage.run(main)
    assert first == second
    assert sorted(first) == ["ac", "bd"]
