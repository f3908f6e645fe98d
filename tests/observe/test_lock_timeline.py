"""The timeline of a pool or a lock, in a real browser."""

import asyncio
import random
import sys
from pathlib import Path

import pytest

from temporal_threads.locks.protocol import Address
from temporal_threads.locks.status.past.ledger import MemberRecord, Period, RequestRecord
from temporal_threads.locks.status.past.reader import LockPast, Window
from temporal_threads.observe.collect.lock_timeline import timeline_of
from temporal_threads.observe.render.page import render_page
from temporal_threads.proto.locks_pb2 import Drain, Request, Ticket
from tests.locks import lab as lab_fixtures
from tests.locks.support import Lock, revoke, sleeper
from tests.observe.support import HOSTILE

lab = lab_fixtures.lab
PROGRAM = Path(sys.executable).with_name("temporal-threads")
HOUR = 3_600_000
DAY = Window(1_798_790_000_000, 1_798_790_000_000 + 24 * HOUR)


def busy_day(members, jobs, kind="pool"):
    """Make up a day with a rush hour, in which some jobs give up and some lose their leases."""
    rng, systems = random.Random(1), ["linux", "mac", "android"][:members]
    labels = {f"bot-{n:02}": {"os": systems[n % len(systems)]} for n in range(members)}
    free_at, records = dict.fromkeys(labels, 0), []
    mean_ms = 0.55 * 24 * HOUR * members / jobs
    hours = (rng.uniform(-1, 24) if n % 4 else rng.gauss(12, 1.5) for n in range(jobs))
    for n, asked in enumerate(sorted(DAY.since_ms + round(hour * HOUR) for hour in hours)):
        wants = {"os": rng.choice(systems)}
        request = Request(labels=wants if kind == "pool" else {})
        record = RequestRecord(Ticket(workflow_id=f"bisect-{n}", request=request), asked)
        records.append(record)
        member = min((name for name in labels if labels[name] == wants), key=free_at.get)
        if (granted := max(asked + 50, free_at[member])) > asked + HOUR:
            record.outcome, record.ended_ms = "gave up", asked + HOUR
            continue
        record.member = member if kind == "pool" else ""
        record.token, record.granted_ms = n + 1, granted
        record.ended_ms = granted + round(rng.expovariate(1 / mean_ms)) + 1
        record.outcome = "lost" if rng.random() < 0.005 else "released"
        record.freed_ms = free_at[member] = record.ended_ms + 10_000 * (record.outcome == "lost")
    known = {name: MemberRecord(each, [Period(0)]) for name, each in labels.items()}
    drain = Period(DAY.since_ms + 9 * HOUR, drain=Drain(by=HOSTILE, reason=HOSTILE))
    known[HOSTILE] = MemberRecord({HOSTILE: HOSTILE}, [Period(DAY.since_ms + 3 * HOUR)], [drain])
    direct = RequestRecord(Ticket(workflow_id=HOSTILE), 1, DAY.since_ms + 5 * HOUR)
    direct.outcome, direct.ended_ms = "released", DAY.since_ms + 8 * HOUR
    direct.freed_ms = direct.ended_ms
    address = Address(kind, "lab", HOSTILE)
    return LockPast(address, DAY, False, True, records, known, {HOSTILE: [direct]}, [])


@pytest.mark.slow
async def test_the_command_draws_a_pool_and_a_member(runner, lab, temporal_server, show, tmp_path):
    pool, space, file = Lock(runner, "pool"), runner.temporal.task_queue, tmp_path / "page.html"
    await lab.pool.add_all(["r", HOSTILE])
    await lab.pool.drain(HOSTILE, reason=HOSTILE)
    async with lab.mutex.lock("r", 600):
        pass
    async with runner.worker(sleeper):
        holder = await pool.held_by(sleeper, "a", grace=0.1)
        waiter = await pool.awaited_by(sleeper, "b")
        await revoke(pool)
        await runner.seen("b")

    async def drawn(*words):
        words = ["timeline", "--address", temporal_server.address, *words, space, "r", "-o", file]
        process = await asyncio.create_subprocess_exec(PROGRAM, *words)
        assert await process.wait() == 0
        return await show(file.read_text(encoding="utf-8"))

    async def labels(kind):
        bars = await page.locator(f".bar.{kind}").all()
        return [await bar.get_attribute("aria-label") for bar in bars]

    page = await drawn("--pool")
    assert sorted(await page.locator(".name").all_text_contents()) == sorted(
        ["r", HOSTILE, "any member"]
    )
    assert await labels("hold") == [f"Lock hold {holder.id}", f"Lock hold {waiter.id}"]
    assert await labels("failed") == [f"Lock hold {holder.id}"]
    assert await labels("direct") == [f"Locked directly {runner.client.identity}"]
    assert await labels("drain") == [f"Drained {HOSTILE}"]
    assert await labels("wait") == [f"Lock wait {holder.id}", f"Lock wait {waiter.id}"]
    await page.locator(".bar.failed").focus()
    assert "the operator said so" in await page.locator("#tip").text_content()
    await page.fill("#filter", waiter.id)
    assert await labels("hold.dim") == [f"Lock hold {holder.id}"]

    page = await drawn("--lock")
    callers = [runner.client.identity, holder.id, waiter.id]
    assert await page.locator(".name").all_text_contents() == ["Held", "Waiting", *callers]


async def test_bars_are_placed_by_the_clock_and_cut_at_the_windows_edge(show):
    page = await show(render_page(timeline_of(busy_day(3, 100))))
    axis = await page.locator("#ticks").bounding_box()
    drain = await page.locator(".bar.drain").bounding_box()
    assert drain["x"] == pytest.approx(axis["x"] + axis["width"] * 9 / 24, abs=1)
    assert drain["x"] + drain["width"] == pytest.approx(axis["x"] + axis["width"], abs=1)
    lefts = await page.locator(".bar").evaluate_all("bars => bars.map(bar => bar.offsetLeft)")
    assert min(lefts) == 0
    assert {"12:00", "2027-01-02"} <= set(await page.locator(".tick").all_text_contents())


@pytest.mark.parametrize(("kind", "members"), [("pool", 30), ("mutex", 1)])
def test_a_crowded_day_keeps_its_whole_length_and_every_loss(kind, members):
    past = busy_day(members, 15_000, kind)
    timeline = timeline_of(past)
    [section] = [each for each in timeline.sections if each.title in ("Members", "The lock")]
    holds = [bar for lane in section.lanes.values() for bar in lane.bars if bar.kind == "hold"]
    inside = [r for r in past.requests if r.token and DAY.overlaps(r.granted_ms, r.ended_ms)]
    lost = [r for r in inside if r.outcome == "lost" and r.ended_ms <= DAY.until_ms]
    assert sum(bool(bar.failure) for bar in holds) == len(lost) > 0
    assert len(holds) < len(inside)
    drawn = sum((bar.ended - bar.began) * bar.filled for bar in holds if bar.ended)
    held = sum(r.ended_ms - r.granted_ms for r in inside if r.ended_ms <= DAY.until_ms) / 1000
    assert drawn == pytest.approx(held + 3 * 3600 * (kind == "mutex"))
    assert "left out" not in render_page(timeline)
