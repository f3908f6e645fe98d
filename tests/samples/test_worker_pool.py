from samples.worker_pool import WorkerPool, measure, run_benchmark


async def test_every_benchmark_reports_and_no_two_share_the_machine(temporal):
    async with temporal.worker([WorkerPool, run_benchmark.workflow], [measure]):
        report = await temporal.run(WorkerPool.run)
    assert report.splitlines() == [
        "render took 87 ms",
        "scroll took 16 ms",
        "startup took 412 ms",
        "teleport failed: it is not installed on bot-123",
    ]
    moments = sorted(
        (event.event_time.ToNanoseconds(), kind == "scheduled")
        for history in await temporal.histories()
        for event in history.events
        for kind in ("scheduled", "completed", "failed")
        if event.HasField(f"activity_task_{kind}_event_attributes")
    )
    assert [begins for _, begins in moments] == [True, False] * 4
