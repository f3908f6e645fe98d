import pytest
from temporalio.exceptions import ApplicationError

from temporal_threads import Shard, ThreadFailedError, run_sharded, thread
from tests.support import forever, note, where


@pytest.mark.parametrize("nb_threads", [1, 2, 3, 7, 20])
def test_every_line_has_one_owner_and_take_agrees(nb_threads):
    lines = range(1, 12)
    shards = [Shard(n, nb_threads) for n in range(1, nb_threads + 1)]
    for shard in shards:
        expected = [line for line in lines if line % nb_threads == shard.num_thread - 1]
        assert shard.take(iter(lines)) == [line for line in lines if shard.owns(line)] == expected
    assert sorted(line for shard in shards for line in shard.take(lines)) == list(lines)


async def test_shards_count_from_one():
    with pytest.raises(ValueError, match="no shard 0/3"):
        Shard(0, 3)
    with pytest.raises(ValueError, match="nb_threads must be a positive integer"):
        await run_sharded(job, "", nb_threads=0)


@thread
async def job(shard: Shard, letters: str) -> str:
    if letters:
        return "".join(shard.take(letters))
    if shard.num_thread == 2:
        raise ApplicationError("bad shard")
    try:
        await forever()
    finally:
        await note(f"{shard.num_thread} cleans up")


@thread
async def sharded(placement: str) -> list[str]:
    with pytest.raises(ThreadFailedError, match="bad shard"):
        await run_sharded(job, "", nb_threads=3, placement=where(placement))
    await note("raised")
    return await run_sharded(job, "abcdefg", nb_threads=3, placement=where(placement))


async def test_results_come_in_shard_order_and_a_failure_stops_the_rest(
    replaying_runner, placement
):
    assert await replaying_runner.run(sharded, placement) == ["cf", "adg", "be"]
    assert (sorted(replaying_runner.trace[:2]), replaying_runner.trace[2:]) == (
        ["1 cleans up", "3 cleans up"],
        ["raised"],
    )
