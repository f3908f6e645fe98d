"""A phone and a host of one rack: a process takes them, and a workflow waits for them."""

from temporal_threads import ResourcePool, thread
from tests.histories.programs import step

LOCK_ID = "pool:ns:lab"
WANTED = [{"kind": "phone"}, {"kind": "host"}]


@thread
async def main() -> list[str]:
    async with ResourcePool("ns", "lab").acquire_all(WANTED, 60, same=["rack"]) as leases:
        return [await step(lease.resource) for lease in leases]


async def play(stage):
    pool = ResourcePool("ns", "lab", client=stage.client)
    await pool.add("far-host", labels={"kind": "host", "rack": "2"})
    await pool.add("host", labels={"kind": "host", "rack": "1"})
    await pool.add("phone", labels={"kind": "phone", "rack": "1"})
    async with pool.acquire_all(WANTED, 60, same=["rack"]) as (phone, host):
        assert (phone.resource, host.resource) == ("phone", "host")
        handle = await stage.start(main)
        await stage.queued(LOCK_ID, 2, 2)
    assert await handle.result() == ["phone", "host"]
    await stage.queued(LOCK_ID, 0, 0)
