"""Workers of the release and of today's code share locks, as they do during a rolling upgrade."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from temporal_threads.locks.delivery.client import deliver
from temporal_threads.locks.delivery.messages import delivery_of
from temporal_threads.locks.protocol import DEFAULT_TASK_QUEUE, Address
from temporal_threads.proto.locks_pb2 import Release
from temporal_threads_dev_server import DevServer
from tests.upgrade.contest import Contest, result_of, until
from tests.upgrade.programs import CAPACITY, RELEASE, TODAY, Carrier
from tests.upgrade.versions import export


@pytest.fixture
def fleet(release, today):
    @asynccontextmanager
    async def running(host):
        """A worker of each version, on a task queue of that name. Only ``host`` serves locks."""

        def worker(version):
            hosting = ["--host-locks"] if version.name == host else []
            return version.worker(
                f"--address={server.address}", f"--task-queue={version.name}", *hosting
            )

        async with DevServer() as server, worker(release), worker(today) as client:
            yield client

    return running


@pytest.mark.parametrize(("host", "guest"), [(RELEASE, TODAY), (TODAY, RELEASE)])
@pytest.mark.starts_server
async def test_callers_of_both_versions_take_turns(fleet, tmp_path, host, guest):
    async def take_turns(contest):
        callers = [guest, host, host, guest, guest]
        await contest.prepare(guest)
        for number, version in enumerate(callers):
            await contest.join(version, in_child=number == 0)
        await contest.finish()
        assert [entry.version for entry in contest.entries("enter")] == callers
        assert await contest.hosts() == {host}

    async with fleet(host) as client:
        await asyncio.gather(*(take_turns(Contest(client, kind, tmp_path)) for kind in CAPACITY))


@pytest.mark.starts_server
async def test_versions_that_do_not_exclude_each_other_are_caught(fleet, tmp_path):
    async with fleet(TODAY) as client:
        contest = Contest(client, "mutex", tmp_path)
        await contest.join(RELEASE)
        # This is what would happen if today's code gave the same lock another workflow ID.
        await contest.join(TODAY, namespace="another")
        with pytest.raises(AssertionError, match="held r at the same time"):
            await contest.finish()


@pytest.mark.starts_server
async def test_the_release_ignores_a_report_and_a_newer_host_of_that_run_heeds_the_next(
    release, today, tmp_path
):
    async with DevServer() as server:
        options = [f"--address={server.address}", "--task-queue=q", "--host-locks"]
        async with release.worker(*options) as client:
            contest = Contest(client, "mutex", tmp_path)
            await contest.join("q")
            lock = client.get_workflow_handle(contest.lock_id)

            async def reporters(reporter):
                """Send a report, and give the reporters that the lock then knows."""
                request = (await lock.query("status"))["holders"][0]["request"]
                report = {"id": request["id"], "run_id": request["run_id"], "reporter": reporter}
                await lock.signal("report-work-event", report)
                [holder] = (await lock.query("status"))["holders"]
                return [work["reporter"] for work in holder.get("running", [])]

            assert await reporters("first") == []
        async with today.worker(*options):
            assert await reporters("second") == ["second"]
            await contest.finish()


@pytest.mark.starts_server
async def test_a_newer_host_that_comes_and_goes_leaves_the_lock_to_the_release(
    release, today, tmp_path
):
    async with DevServer() as server:
        options = [f"--address={server.address}", "--task-queue=q", "--host-locks"]
        async with release.worker(*options) as client:
            contest = Contest(client, "mutex", tmp_path)
            await contest.join("q")
        async with today.worker(*options):
            await contest.join("q")
            assert TODAY in await contest.hosts()
        async with release.worker(*options):
            await contest.finish()


@pytest.mark.starts_server
async def test_after_a_downgrade_the_release_recovers_a_lock_that_is_terminated(
    release, today, tmp_path
):
    async with DevServer() as server:
        options = [f"--address={server.address}", "--task-queue=q", "--host-locks"]
        async with today.worker(*options) as client:
            contest = Contest(client, "mutex", tmp_path)
            await contest.join("q")
            await contest.join("q")
        await client.get_workflow_handle(contest.lock_id).terminate()
        nothing = delivery_of(Address.of(contest.lock_id, None), Release(), contest.lock_id)
        await deliver(client, DEFAULT_TASK_QUEUE, nothing)
        async with release.worker(*options):
            await contest.join("q")
            await contest.finish()


@pytest.mark.starts_server
async def test_the_release_neither_grants_nor_forgets_a_carried_lease(
    release, today, tmp_path, capfd
):
    async def release_refuses():
        return "needs protocol version 2" in capfd.readouterr().err

    async def has_granted():
        events = (await lock.fetch_history()).events
        return any(
            e.HasField("signal_external_workflow_execution_initiated_event_attributes")
            for e in events
        )

    async def is_claimed():
        holders = (await lock.query("status")).get("holders", [{}])
        return holders[0].get("custody", {}).get("number") == "2"

    async def rival_waits():
        return await contest.holders_and_waiters() == (["carrier"], [rival])

    async with DevServer() as server:
        address = f"--address={server.address}"
        hosting = [address, "--task-queue=hosts", "--host-locks"]
        async with today.worker(address, "--task-queue=q") as client:
            contest = Contest(client, "mutex", tmp_path)
            lock = client.get_workflow_handle(contest.lock_id)
            async with release.worker(*hosting):
                args = ["mutex-test", []]
                await client.start_workflow(Carrier.run, args=args, id="carrier", task_queue="q")
                await until("the release has refused the request", release_refuses)
                assert not await has_granted()
            async with today.worker(*hosting):
                await until("the next run has claimed the lease", is_claimed)

            await lock.terminate()
            capfd.readouterr()
            # It would not stop in order, because it keeps retrying the recovery.
            async with release.worker(*hosting, killed=True):
                rival = await contest.start("q")
                await until("the release has refused to recover", release_refuses)
                assert not await has_granted()
            async with today.worker(*hosting):
                await until("the rival waits for the carrier", rival_waits)
                await client.get_workflow_handle("carrier").signal("leave", "now")
                first, second = await result_of(client, "carrier")
                assert first == second
                await contest.finish()


def test_a_clone_without_the_release_fails_and_says_what_to_do(tmp_path):
    with pytest.raises(pytest.fail.Exception, match=r"released commit 0{40}.*--unshallow"):
        export("0" * 40, tmp_path)
