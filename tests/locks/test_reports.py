"""How long each kind of report keeps each kind of lock, with no server."""

import pytest

from temporal_threads import Limits
from temporal_threads.proto.locks_pb2 import Release, Report, Request, Revoke
from tests.locks.simulated_lock import RUN_ID, SimulatedLock, member
from tests.locks.support import KINDS

GRACE_MS, TERM_MS, DAY_MS = 10_000, 15_000, 86_400_000


def report(reporter="worker", lasts_ms=TERM_MS, id="a", **fields):
    return Report(id=id, run_id=RUN_ID, reporter=reporter, lasts_ms=lasts_ms, **fields)


STANDING = report("holder", lasts_ms=0)
RELEASE = Release(id="a", run_id=RUN_ID)
UNQUIET = Release(id="a", run_id=RUN_ID, unquiet=True)


@pytest.fixture(params=KINDS)
def lock(request):
    """A lock whose holder "a" has just lost its lease, and for which "b" waits."""
    lock = SimulatedLock(pool=request.param == "pool")
    terms = {"run_id": RUN_ID, "grace_ms": GRACE_MS, "permits": int(request.param == "semaphore")}
    lock.task(member("m"))
    lock.task(Request(id="a", **terms), Request(id="b", **terms))
    lock.task(Revoke())
    return lock


def wait_for_b(lock, most_ms=100_000):
    """Follow the lock's timers. Give how long "b" waits, or None if it is over ``most_ms``."""
    began = lock.now
    lock.task()
    while ("b", RUN_ID) not in lock.table.holders:
        # A step that probes asks for no timer, so take the one that follows the probe.
        lock.task()
        if (lock.timer_at or DAY_MS + began) > began + most_ms:
            return None
        lock.now = lock.timer_at
        lock.task()
    return lock.now - began


@pytest.mark.parametrize(
    ("messages", "wait_ms"),
    [
        ([], GRACE_MS),
        ([report()], TERM_MS),
        ([report(lasts_ms=1)], GRACE_MS),
        ([report(), report(stopped=True)], GRACE_MS),
        ([report(), report("another", stopped=True)], TERM_MS),
        ([report(), RELEASE], TERM_MS),
        ([report(), RELEASE, report(stopped=True)], 0),
        ([UNQUIET, report()], TERM_MS),
        ([report(id="b")], GRACE_MS),
        ([STANDING], None),
        ([STANDING, report("holder", stopped=True)], GRACE_MS),
        ([STANDING, RELEASE], 0),
        ([STANDING, UNQUIET], GRACE_MS),
        ([UNQUIET, STANDING], GRACE_MS),
        ([STANDING, report(), Revoke(force=True), report(), STANDING], GRACE_MS),
        ([report(str(n), stopped=stop) for stop in (False, True) for n in range(17)], TERM_MS),
    ],
)
@pytest.mark.parametrize("then", [None, "roll_over", "terminate"])
def test_when_the_lock_moves_on(lock, messages, wait_ms, then):
    lock.task(*messages)
    if then:
        getattr(lock, then)()
    # A successor starts a millisecond later.
    assert wait_for_b(lock) == pytest.approx(wait_ms, abs=1)


def test_a_standing_report_ends_a_grace_period_after_its_holder_has_closed(lock):
    lock.task(STANDING)
    assert wait_for_b(lock) is None
    lock.closed_workflows.add("w")
    assert GRACE_MS <= wait_for_b(lock) <= GRACE_MS + 5_000


def test_a_reset_keeps_the_reports(lock):
    lock.task(STANDING)
    lock.reset()
    lock.roll_over()
    assert wait_for_b(lock) is None


def test_after_an_outage_a_report_gets_one_term_to_be_renewed_and_no_second(lock):
    lock.task(report())
    lock.now += DAY_MS
    assert wait_for_b(lock, TERM_MS - 1) is None
    lock.now += DAY_MS
    assert wait_for_b(lock) == 0


def test_a_full_table_with_reports_fits_a_payload():
    lock = SimulatedLock()
    names = [str(number).zfill(3_000) for number in range(600)]
    lock.task(*(Request(id=name, run_id=RUN_ID, permits=1_000, grace_ms=1) for name in names))
    holders = [key[0] for key in lock.table.holders]
    assert 0 < len(holders) < len(names)
    lock.task(*(report("r" * 500, 0, name, what="w" * 500) for name in holders))
    lock.task(*(report("s" * 500, TERM_MS, name, what="w" * 500) for name in holders), Revoke())
    assert lock.roll_over() < Limits().payload_bytes
    assert lock.terminate() < Limits().payload_bytes
    lock.now += DAY_MS
    lock.task()
    assert len(lock.table.holders) == len(holders)
