"""How bots come and go in their pool, without undoing a drain that someone else has set."""

from collections.abc import Mapping

from temporalio import activity

from temporal_threads import ResourcePool

from .model import LOCK_NAMESPACE

SILENCE = "benchmark_jobs"
"""Who has drained a bot that fell silent. Only such a drain ends when the bot is back."""


async def join(pool: ResourcePool, bot: str, labels: Mapping[str, str] | None) -> None:
    await pool.add(bot, labels=labels)
    if (await drained_by(pool)).get(bot) == SILENCE:
        await pool.restore(bot)


async def leave(pool: ResourcePool, bot: str) -> None:
    """A drained bot stays a member, because the pool forgets the drain of one that is removed."""
    if (await drained_by(pool)).get(bot) is None:
        await pool.remove(bot)


async def drain(pool: ResourcePool, bot: str, *, by: str, reason: str) -> None:
    """Drain a bot, unless it has left the pool or is drained already."""
    members = await drained_by(pool)
    if bot in members and members[bot] is None:
        await pool.drain(bot, by=by, reason=reason)


@activity.defn
async def drain_silent_bot(pool: str, bot: str) -> None:
    """This is an activity because a workflow cannot read a pool's status."""
    bots = ResourcePool(LOCK_NAMESPACE, pool, client=activity.client())
    await drain(bots, bot, by=SILENCE, reason="it fell silent, and is restored when it answers")


async def drained_by(pool: ResourcePool) -> dict[str, str | None]:
    """Give who has drained each member, or None for one that is in service."""
    members = (await pool.status()).members
    return {m.name: m.drain.by if m.drain else None for m in members if m.state != "removed"}
